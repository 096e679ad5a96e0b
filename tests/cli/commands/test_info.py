from pathlib import Path

import numpy as np
import xarray as xr

import imgsvd


def test_info_describes_image(cli, photo_crop):
    size = Path("a.png").stat().st_size
    (record,) = cli("info", "a.png", "--json").records
    assert (
        record.items() >= {"width": 80, "height": 60, "channels": 3, "dtype": "uint8", "bytes": size}.items()
    )
    assert record["bits_per_pixel"] == 8 * size / (60 * 80)
    assert record["method"] is None
    assert cli("info", "a.png").stdout.startswith("a.png: 80 × 60, 8-bit RGB, ")


def test_info_describes_isvd_file_without_extension(cli, photo_crop):
    pixels = np.stack([photo_crop[..., :2]] * 5).astype(np.uint16)
    stack = imgsvd.Picture(pixels, is_stack=True, has_alpha=True, dpi=(300, 300))
    Path("stack").write_bytes(imgsvd.encode(stack, rank=3, center=True))
    (record,) = cli("info", "stack", "--json").records
    expected = {
        "shape": [5, 60, 80, 2],
        "has_alpha": True,
        "method": "rank",
        "ranks": [3] * 5,
        "centered": True,
    }
    assert record.items() >= expected.items()
    line = cli("info", "stack").stdout
    assert "16-bit gray+alpha, 5 frames, axes FYXC, rank 3, centered" in line
    assert line.endswith(", 300 dpi\n")


def test_info_detects_corrupt_byte(cli, photo_crop):
    data = bytearray(imgsvd.encode(photo_crop, rank=3))
    data[len(data) // 2] ^= 1
    Path("a.isvd").write_bytes(data)
    result = cli("info", "a.isvd")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "checksum" in result.stderr


def test_info_shows_axes_calibration_and_missing_count_after_compression(cli, rng):
    pixels = rng.random((4, 2, 8, 9), np.float32)
    pixels[0, 0, :3] = np.nan
    spacing = {"X": (0.25, "um"), "Y": (0.25, "um"), "T": (2.5, "s")}
    imgsvd.write("h.tif", imgsvd.Picture(pixels, axes="TCYX", spacing=spacing))
    cli("compress", "h.tif", "--max-error=0.01")
    for record in cli("info", "h.tif", "h.tif.isvd", "--json", "--jobs=1").records:
        assert (record["axes"], record["shape"], record["missing"]) == ("TCYX", [4, 2, 8, 9], 27)
        assert record["spacing"]["T"] == {"step": 2.5, "unit": "s"}
    line = cli("info", "h.tif.isvd").stdout
    for part in ("axes TCYX", "--max-error 0.01", "27 missing samples", "X 0.25 um", "T 2.5 s"):
        assert part in line


def test_info_prints_attrs_as_plain_text(cli):
    attrs = {"note": "\x1b[2J\x9b\u202e[red]\n", "long": "a" * 999}
    imgsvd.write("a.isvd", np.zeros((4, 4), "u1"), attrs=attrs)
    (line,) = cli("info", "a.isvd").stdout.splitlines()
    assert line.isprintable()
    assert "[red]" in line
    assert len(line) < 400
    assert cli("info", "a.isvd", "--json").records[0]["attrs"] == attrs


def test_info_prints_the_labels_of_a_data_array(cli):
    imgsvd.write("a.isvd", xr.DataArray(np.eye(2), {"lat": [1, 2]}, ("lat", "lon"), "z", {"units": "m"}))
    expected = 'variable z(lat, lon), coordinates (lat), attrs {"units": "m"}\n'
    assert cli("info", "a.isvd").stdout.endswith(expected)


def test_info_prints_absolute_bounds(cli):
    imgsvd.write("a.isvd", np.arange(201, dtype="f4").reshape(3, 67), max_error=0.01, error_unit="range")
    assert "--error-unit range, absolute max_error 2, " in cli("info", "a.isvd").stdout
    assert cli("info", "a.isvd", "--json").records[0]["absolute_bounds"] == {"max_error": [2]}
