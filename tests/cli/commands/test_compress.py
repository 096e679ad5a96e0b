import csv
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import imgsvd
from imgsvd.lowrank import sweep


def compute_file_psnr(file, original, peak=255):
    return peak_signal_noise_ratio(original, imgsvd.read(file).pixels, data_range=peak)


def test_compress_to_png_matches_lapack_truncation(cli, photo_crop):
    assert cli("compress", "a.png", "--rank=6", "--format=png").exit_code == 0
    u, s, vt = np.linalg.svd(np.moveaxis(photo_crop, -1, 0).astype(float), full_matrices=False)
    expected = np.moveaxis((u[..., :6] * s[:, None, :6]) @ vt[:, :6], 0, -1).clip(0, 255)
    assert np.abs(np.asarray(Image.open("a.png.r6.png")) - expected).mean() < 0.3


@pytest.mark.parametrize(
    ("args", "outputs"),
    [
        ("--psnr 30", ["a.png.isvd"]),
        ("--rank 5", ["a.png.isvd"]),
        ("--rank 9,5,9", ["a.png.r9.isvd", "a.png.r5.isvd"]),
        ("--rank 5 --rank 9 --format PNG", ["a.png.r5.png", "a.png.r9.png"]),
        ("--energy 0.95,0.9999999,1 -f png", ["a.png.e0.95.png", "a.png.e0.9999999.png", "a.png.e1.png"]),
        ("--rank 5 --center --format webp", ["a.png.r5.centered.webp"]),
        ("--rank 5 --format jpg", ["a.png.r5.jpg"]),
        ("--rank 5 --format gif", ["a.png.r5.gif"]),
        ("--rank 5 -o new/B.JPEG --format jpg", ["new/B.JPEG"]),
        ("--rank auto,5 -f png", ["a.png.rauto.png", "a.png.r5.png"]),
        ("--relative-error 0.05,0", ["a.png.error0.05.isvd", "a.png.error0.isvd"]),
        ("--channel-ranks 9,3,3 --color-space ycbcr -f png", ["a.png.r9-3-3.ycbcr.png"]),
        ("--rmse 4 -o new", ["new/a.png.isvd"]),
    ],
)
def test_compress_reports_name_size_and_psnr_of_each_output(cli, photo_crop, args, outputs):
    records = cli("compress", "a.png", *args.split(), "--json").records
    assert [record["output"] for record in records] == outputs
    for record in records:
        assert record["source_bytes"] == Path("a.png").stat().st_size
        assert record["output_bytes"] == Path(record["output"]).stat().st_size
        with np.errstate(divide="ignore"):
            assert float(record["psnr"]) == pytest.approx(
                compute_file_psnr(record["output"], photo_crop), abs=1e-3
            )


@pytest.mark.parametrize("format", ["gif", "avif"])
def test_compress_measures_only_visible_pixels_after_lossy_format(cli, photo_crop, format):
    gray, visible = photo_crop[..., 0], photo_crop[..., 1] > 100
    imgsvd.write("g.png", np.dstack([gray, visible * np.uint8(255)]))
    (record,) = cli("compress", "g.png", "--rank=5", "--format", format, "--json").records
    written = np.asarray(Image.open(record["output"]).convert("RGBA"))[..., 0]
    assert record["psnr"] == pytest.approx(peak_signal_noise_ratio(gray[visible], written[visible]), abs=0.01)


def test_compress_selects_least_rank_within_relative_error(cli, photo_crop):
    (record,) = cli("compress", "a.png", "--relative-error=0.05", "--json").records
    squares = np.linalg.svdvals(np.moveaxis(photo_crop, -1, 0).astype(float)) ** 2
    errors = np.sqrt(np.abs(1 - squares.cumsum(axis=1) / squares.sum(axis=1, keepdims=True)))
    assert record["ranks"] == (1 + np.sum(errors > 0.05, axis=1)).tolist()


def test_compress_reports_clipped_fraction(cli, rng):
    imgsvd.write("b.png", pixels := rng.integers(0, 2, (20, 30), np.uint8) * 255)
    u, s, vt = np.linalg.svd(pixels.astype(float))
    values = np.rint((u[:, :5] * s[:5]) @ vt[:5])
    expected = np.mean((values < 0) | (values > 255))
    line = cli("compress", "b.png", "--rank=5", "--format=png", "--report=r.json").stdout
    assert json.loads(Path("r.json").read_text())[0]["clipped_fraction"] == pytest.approx(expected)
    assert f" {100 * expected:.2g}% of samples clipped" in line


def test_compress_meets_psnr_and_size_targets(cli, photo_crop):
    cli("compress", "a.png", "--psnr=33", "-o", "psnr.isvd")
    cli("compress", "a.png", "--size=1.2kB", "-o", "size.isvd")
    assert compute_file_psnr("psnr.isvd", photo_crop) >= 33
    assert 1000 < Path("size.isvd").stat().st_size <= 1200


def test_compress_rejects_unreachable_size(cli, photo_crop):
    result = cli("compress", "a.png", "--size=5")
    assert result.exit_code == 1
    assert "out of reach" in result.stderr
    assert not Path("a.png.isvd").exists()


def test_compress_decomposes_once_for_several_ranks(cli, photo_crop, monkeypatch):
    monkeypatch.setattr(sweep, "decompose_by_rule", decompose := Mock(wraps=sweep.decompose_by_rule))
    records = cli("compress", "a.png", "--rank=2,9,4", "--json").records
    assert [record["ranks"] for record in records] == [[2] * 3, [9] * 3, [4] * 3]
    assert [call.args[1].rank for call in decompose.call_args_list] == [9]


def test_skip_existing_writes_only_missing_ranks(cli, photo_crop):
    Path("a.png.r2.png").write_bytes(existing := Path("a.png").read_bytes())
    (record,) = cli("compress", "a.png", "--rank=2,9", "--format=png", "--skip-existing", "--json").records
    assert (record["output"], record["rank"]) == ("a.png.r9.png", 9)
    assert Path("a.png.r2.png").read_bytes() == existing


def test_compress_clamps_rank_to_shorter_side_losslessly(cli, photo_crop):
    result = cli("compress", "a.png", "--rank=500")
    assert "rank 60, lossless" in result.stdout
    assert "rank 500 is lowered to 60" in result.stderr
    assert "is lossless" in result.stderr
    np.testing.assert_array_equal(imgsvd.read("a.png.isvd").pixels, photo_crop)


def test_compress_suggests_center_when_energy_selects_low_rank(cli, photo_crop):
    assert "--center" in cli("compress", "a.png", "--energy=0.9", "-o", "1").stderr
    assert "--center" not in cli("compress", "a.png", "--energy=0.9999", "-o", "2").stderr
    assert "--center" not in cli("compress", "a.png", "--energy=0.3", "--center", "-o", "3").stderr


def test_compress_by_rank_suggests_psnr_once(cli, photo_crop):
    assert cli("compress", "a.png", "--rank=3,6").stderr.count("--psnr gives far smaller") == 1
    assert "--psnr" not in cli("compress", "a.png", "--psnr=30").stderr


def test_compress_uses_data_range_as_peak_for_16_bit_image(cli, photo_crop):
    pixels = photo_crop[..., 0].astype(np.uint16) * 10 + 30000
    imgsvd.write("deep.png", pixels)
    line = cli("compress", "deep.png", "--rank=4", "-o", "out.png").stdout
    error = np.sqrt(np.mean((imgsvd.read("out.png").pixels - pixels.astype(float)) ** 2))
    peak = int(np.ptp(pixels))
    assert f"PSNR {20 * np.log10(peak / error):.2f} dB (peak {peak:,}, RMSE {error:.4g})" in line


def test_compress_rejects_format_that_cannot_store_image(cli, photo_crop):
    imgsvd.write("deep.png", photo_crop.astype(np.uint16) * 257)
    result = cli("compress", "deep.png", "--rank=4", "-o", "out.jpg")
    assert result.exit_code == 1
    assert "png" in result.stderr.lower().removeprefix("error: deep.png")
    assert not Path("out.jpg").exists()


@pytest.mark.parametrize("out", ["out.png", "out.isvd"])
def test_compress_keeps_exif_only_on_request(cli, photo_crop, out):
    exif = Image.Exif()
    exif[0x010F] = "Maker"
    Image.fromarray(photo_crop).save("a.jpg", exif=exif)
    assert "dropped: EXIF (a.jpg)" in cli("compress", "a.jpg", "--rank=4", "-o", out).stderr
    assert imgsvd.read(out).exif is None
    cli("compress", "a.jpg", "--rank=4", "-o", out, "--overwrite", "--keep-exif")
    assert b"Maker" in imgsvd.read(out).exif


def test_compress_lists_dropped_metadata(cli, photo_crop):
    imgsvd.write("map.tif", imgsvd.Picture(photo_crop, spacing={"X": (2, "um"), "Y": (2, "um")}))
    assert "dropped: calibration (map.tif)" in cli("compress", "map.tif", "--rank=4", "-o", "a.bmp").stderr
    assert "dropped" not in cli("compress", "map.tif", "--rank=4").stderr


def test_compress_requires_axes_for_ambiguous_array(cli, rng):
    np.save("a.npy", rng.integers(0, 255, (6, 7, 8), np.uint8))
    assert "--axes" in cli("compress", "a.npy", "--rank=2").stderr
    assert len(cli("compress", "a.npy", "--rank=2", "--axes=fhw", "--json").records[0]["ranks"]) == 6


def test_max_samples_sets_limit(cli, photo_crop):
    assert (
        "--max-samples" in cli("compress", "a.png", "--rank=2", "--max-samples", photo_crop.size - 1).stderr
    )
    assert cli("compress", "a.png", "--rank=2", "--max-samples", photo_crop.size).exit_code == 0


def test_compress_report_records_results_and_failures(cli, photo_crop):
    result = cli("compress", "a.png", "=1+1.png", "--rank=2,4", "--report=r.csv", "--json")
    with Path("r.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert result.exit_code == 1
    assert [(row["file"], row["status"], row["rank"]) for row in rows] == [
        ("a.png", "done", "2"),
        ("a.png", "done", "4"),
        ("'=1+1.png", "failed", ""),
    ]
    assert float(rows[0]["psnr"]) == result.records[0]["psnr"]
    assert int(rows[1]["output_bytes"]) == Path("a.png.r4.isvd").stat().st_size
    assert "No such file" in rows[2]["error"]


def test_existing_report_stops_batch_before_any_output(cli, photo_crop):
    Path("r.json").write_text("existing")
    assert cli("compress", "a.png", "--rank=2", "--report=r.json").exit_code == 1
    assert Path("r.json").read_text() == "existing"
    assert not Path("a.png.isvd").exists()
    cli("compress", "a.png", "--rank=2", "--report=r.json", "--overwrite")
    assert json.loads(Path("r.json").read_text())[0]["output"] == "a.png.isvd"


def test_resumed_report_includes_sizes_of_skipped_outputs(cli, photo_crop):
    cli("compress", "a.png", "--rank=2,3")
    cli("compress", "a.png", "--rank=2,4", "--skip-existing", "--report=r.json")
    rows = json.loads(Path("r.json").read_text())
    assert [(row["status"], row["output"], row["output_bytes"]) for row in rows] == [
        ("skipped", "a.png.r2.isvd", Path("a.png.r2.isvd").stat().st_size),
        ("done", "a.png.r4.isvd", Path("a.png.r4.isvd").stat().st_size),
    ]


def test_compress_lists_all_dropped_metadata_in_one_line(cli, photo_crop):
    for name in "bcd":
        Image.fromarray(photo_crop).save(f"{name}.jpg", comment="hello", xmp=b"<x/>" * (name == "c"))
    messages = cli("compress", "a.png", "b.jpg", "c.jpg", "d.jpg", "--rank=2,3").stderr.splitlines()
    assert [line for line in messages if "metadata" in line] == [
        "note: metadata dropped: comments (b.jpg and 2 more); XMP (c.jpg)"
    ]


@pytest.fixture
def movie(cli, rng):
    """16-bit frames, which are also saved as m.npy."""
    frames = rng.poisson(900, (12, 24, 32)).astype(np.uint16)
    np.save("m.npy", frames)
    return frames


def test_compress_defaults_to_quality_85_only_for_lossy_input(cli, photo_crop, movie):
    Image.fromarray(photo_crop).save("a.jpg")
    assert cli("compress", "a.jpg").stdout.startswith("a.jpg.isvd: quality 85, ")
    assert Path("a.jpg.isvd").read_bytes() == imgsvd.encode("a.jpg", quality=85)
    line = cli("compress", "a.png").stdout
    assert line.startswith("a.png.isvd: lossless, ")
    assert line.endswith("--quality 85 gives a smaller file\n")
    np.testing.assert_array_equal(imgsvd.read("a.png.isvd").pixels, photo_crop)
    result = cli("compress", "m.npy", "--axes=tyx")
    assert "lossless" in result.stdout
    assert "--max-error gives smaller files" in result.stderr
    np.testing.assert_array_equal(imgsvd.read("m.npy.isvd").pixels, movie)


@pytest.mark.parametrize(
    ("args", "bound"), [("--max-error 9", 9), ("--max-error 20 --rmse 4", 20), ("--lossless", 0)]
)
def test_compress_bounds_and_prints_max_error(cli, movie, args, bound):
    line = cli("compress", "m.npy", "--axes=tyx", *args.split(), "--report=r.json").stdout
    max_error = np.abs(imgsvd.read("m.npy.isvd").pixels - movie.astype(int)).max()
    assert max_error <= bound
    assert line.endswith(f"largest error {max_error}\n")
    assert json.loads(Path("r.json").read_text())[0]["max_error"] == max_error


def test_compress_rejects_quality_for_16_bit_stack_with_option_names(cli, movie):
    assert "--max-error, --rmse" in cli("compress", "m.npy", "--axes=tyx", "--quality=90").stderr


def test_stack_above_max_samples_round_trips(cli):
    np.save("long.npy", np.broadcast_to(np.arange(256, dtype=np.uint8), (300, 256, 256)))
    limit = "--max-samples=1.8e7"
    assert "--max-samples" in cli("compress", "long.npy", "--axes=tyx", "--rank=1", limit).stderr
    assert cli("compress", "long.npy", "--axes=tyx", "--lossless", limit).exit_code == 0
    assert cli("decompress", "long.npy.isvd", "-o", "back.npy", limit).exit_code == 0
    assert Path("back.npy").read_bytes() == Path("long.npy").read_bytes()


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ("", "--quality 85", None),
        ("--quality 85", "", None),
        ("--energy 0.99", "--energy 0.99", None),
        ("--rank 500", "--rank 500", None),
        ("--psnr 30", "--psnr 40", "made with --psnr 30, not --psnr 40"),
        ("--lossless", "", "made with --lossless, not --quality 85"),
        ("--rank 4", "--rank 4 --center", "not --rank 4 --center"),
        ("--rank 4", "--rank 4 --gray", "another size or type"),
        ("--rank auto", "--rank auto", None),
        ("--relative-error 0.1", "--rank auto", "--relative-error 0.1, not --rank auto"),
        ("--channel-ranks 4,2,2", "--channel-ranks 4,2,2", None),
        ("--rank 4", "--channel-ranks 4,2,2 --color-space ycbcr", "ranks 4,2,2 --color-space ycbcr,"),
        ("--gray", "", "another size or type"),
        ("--stack", "", "another size or type"),
        ("--lossless --nodata 3", "--lossless", "another size or type"),
        ("--keep-exif", "--keep-exif", None),
        ("", "--keep-exif", "made without --keep-exif"),
        ("--keep-exif", "", "made with --keep-exif"),
    ],
)
def test_skip_existing_rejects_output_made_with_other_options(cli, photo_crop, first, second, reason):
    exif = Image.Exif()
    exif[0x010F] = "Maker"
    Image.fromarray(photo_crop).save("a.jpg", exif=exif)
    cli("compress", "a.jpg", "-o", "a.isvd", *first.split())
    (record,) = cli("compress", "a.jpg", "-o", "a.isvd", *second.split(), "--skip-existing", "--json").records
    assert record["status"] == ("failed" if reason else "skipped")
    assert not reason or (reason in record["error"] and "--overwrite" in record["error"])


def test_skip_existing_rejects_output_made_with_no_alpha(cli, photo_crop):
    Image.fromarray(photo_crop).convert("RGBA").save("a.png")
    cli("compress", "a.png", "--no-alpha")
    assert "another size or type" in cli("compress", "a.png", "--skip-existing").stderr


@pytest.mark.parametrize("max_error", [0, 9])
def test_recompression_notes_that_errors_add_only_for_lossy_input(cli, movie, max_error):
    imgsvd.write("m.isvd", movie, axes="TYX", max_error=max_error)
    assert ("the errors add" in cli("compress", "m.isvd", "--max-error=20").stderr) == bool(max_error)


def test_skip_existing_rejects_truncated_output(cli, photo_crop):
    Path("a.png.isvd").write_bytes(imgsvd.encode(photo_crop)[:-100])
    assert "is corrupt" in cli("compress", "a.png", "--skip-existing").stderr


@pytest.mark.parametrize(
    "options", [("--chunks=4,16,16",), ("--max-samples=5000",), ("--effort=fast",), ()], ids=str
)
def test_skip_existing_compares_chunks_of_stack(cli, rng, options):
    imgsvd.write("movie.tif", rng.poisson(50, (40, 32, 32)).astype("u2"), axes="TYX")
    arguments = "compress", "movie.tif", "--max-error=3", "--skip-existing", "--json", *options
    assert [cli(*arguments).records[0]["status"] for _ in range(2)] == ["done", "skipped"]
    if not options:
        assert "other chunks" in cli(*arguments, "--max-samples=5000").stderr
