from pathlib import Path

import numpy as np
import pytest

import imgsvd


@pytest.mark.parametrize(
    ("target", "conclusion"),
    [
        ("--max-error=3", "ok for --max-error 3"),
        ("--psnr=33", "ok for --psnr 33"),
        ("--rmse=4", "ok for --rmse 4"),
        ("--lossless", "ok for --max-error 0"),
        ("--quality=50", "no bound to check"),
        ("--rank=3", "no bound to check"),
    ],
)
def test_compare_checks_the_stored_target(cli, photo_crop, target, conclusion):
    cli("compress", "a.png", target)
    result = cli("compare", "a.png", "a.png.isvd")
    assert (result.exit_code, conclusion in result.stdout) == (0, True)
    imgsvd.write("other.png", 255 - photo_crop)
    assert cli("compare", "other.png", "a.png.isvd").exit_code == conclusion.startswith("ok")


@pytest.mark.parametrize(
    ("threshold", "exit_code"),
    [("--max-error=3", 0), ("--max-error=2", 1), ("--psnr=60", 1), ("--rmse=0.1", 1)],
)
def test_compare_thresholds_replace_the_stored_target(cli, photo_crop, threshold, exit_code):
    cli("compress", "a.png", "--max-error=3")
    result = cli("compare", "a.png", "a.png.isvd", threshold, "--json")
    (record,) = result.records
    assert (result.exit_code, record["ok"], record["max_error"]) == (exit_code, not exit_code, 3)


def test_compare_pairs_directories_and_fails_for_absent_or_resized_outputs(cli, photo_crop):
    for name in "a.png", "a.png.tif", "sub/b.png", "c.png", "d.png":
        imgsvd.write(Path("in", name), photo_crop)
    cli("compress", "in", "-o", "in/out", "--rank=2,4", "-j1")
    for path in Path("in/out").glob("[cd].*"):
        path.unlink()
    imgsvd.write("in/out/d.png.isvd", photo_crop[1:])
    result = cli("compare", "in", "in/out", "--json", "-j1")
    pairs = [(Path(record["file"]).name, Path(record.get("image", "")).name) for record in result.records]
    assert pairs == [
        *((name, f"{name}.r{rank}.isvd") for name in ("a.png", "a.png.tif") for rank in (2, 4)),
        ("c.png", ""),
        ("d.png", ""),
        *(("b.png", f"b.png.r{rank}.isvd") for rank in (2, 4)),
    ]
    assert result.exit_code == 1
    assert "no output for it, such as c.png.isvd" in result.stderr
    assert "(60, 80, 3) (YXC), and the image is (59, 80, 3)" in result.stderr


def test_compare_fails_if_missing_samples_differ_and_names_dropped_metadata(cli):
    samples = np.array([[1, 2], [3, -9]], np.int16)
    imgsvd.write("a.tif", samples, nodata=-9)
    np.save("b.npy", samples)
    result = cli("compare", "a.tif", "b.npy")
    assert (result.exit_code, "1 sample missing in only one" in result.stderr) == (1, True)
    assert "metadata dropped: NoData value" in result.stdout
    assert cli("compare", "a.tif", "b.npy", "--nodata=-9").exit_code == 0


def test_compare_reads_a_directory_of_frames_with_stack(cli, photo_crop):
    for index in range(3):
        imgsvd.write(f"frames/{index}.png", photo_crop + index)
    cli("compress", "frames", "--stack", "--max-error=2", "-o", "movie.isvd")
    assert "ok for --max-error 2" in cli("compare", "frames", "movie.isvd", "--stack").stdout
    assert cli("compare", "frames", "movie.isvd").exit_code == 2


@pytest.mark.parametrize("paths", [["a.png"], ["a.png", "./a.png"]])
def test_compare_requires_two_different_paths(cli, photo_crop, paths):
    assert cli("compare", *paths).exit_code == 2


def test_compare_does_not_round_ssim_to_1(cli, photo_crop):
    imgsvd.write("same.png", photo_crop)
    imgsvd.write(
        "other.png", photo_crop ^ (np.arange(80) == 40)[:, None].astype(np.uint8) * (photo_crop < 99)
    )
    assert "SSIM 1.0000" in cli("compare", "a.png", "same.png").stdout
    assert "SSIM 0.9999" in cli("compare", "a.png", "other.png").stdout


@pytest.mark.parametrize("option", ["--max-error", "--rmse"])
def test_compare_checks_the_bound_of_each_band(cli, rng, option):
    cube = rng.normal(size=(48, 48, 3)) * [1, 10, 100]
    np.save("a.npy", cube)
    cli("compress", "a.npy", option, 0.5, "--error-unit=noise", "--effort=fast", "--chunks=24,48,3")
    assert "--error-unit noise --effort fast --chunks 24,48,3" in cli("info", "a.npy.isvd").stdout
    assert f"ok for {option} 0.5 --error-unit noise" in cli("compare", "a.npy", "a.npy.isvd").stdout
    np.save("a.npy", cube + np.array([1, 0, 0]))  # far below the bound of the noisiest band
    result = cli("compare", "a.npy", "a.npy.isvd")
    assert (result.exit_code, "× noise exceeds 0.5" in result.stderr) == (1, True)


def test_compare_checks_the_absolute_value_of_a_range_bound(cli, rng):
    np.save("a.npy", np.pad(rng.random((20, 20)), 1, constant_values=(0, 100)))
    cli("compress", "a.npy", "--max-error=0.001", "--error-unit=range")
    assert "ok for --max-error 0.1" in cli("compare", "a.npy", "a.npy.isvd").stdout
