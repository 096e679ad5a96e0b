import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from skimage.metrics import peak_signal_noise_ratio

import imgsvd
from imgsvd.codec import decoder


@pytest.fixture
def encoded(photo_crop):
    data = imgsvd.encode(photo_crop, rank=8)
    Path("a.png.isvd").write_bytes(data)
    return data


@pytest.mark.parametrize(("rank", "output"), [(None, "a.png.decoded.png"), (3, "a.png.decoded.r3.png")])
def test_decompress_writes_decoded_pixels_under_new_name(cli, encoded, rank, output):
    (record,) = cli("decompress", "a.png.isvd", *([f"--rank={rank}"] if rank else []), "--json").records
    assert (record["output"], record["rank"]) == (output, rank or 8)
    np.testing.assert_array_equal(imgsvd.read(output).pixels, imgsvd.decode(encoded, rank=rank).pixels)


def test_decompress_clamps_rank_to_stored_rank(cli, encoded):
    result = cli("decompress", "a.png.isvd", "--rank=30")
    assert "rank 8," in result.stdout
    assert "rank 30 is lowered to 8" in result.stderr


def test_decompress_writes_floats_as_tiff_and_skips_it_on_rerun(cli, photo_crop):
    Path("f.isvd").write_bytes(imgsvd.encode(photo_crop.astype(np.float32), rank=4))
    assert cli("decompress", "f.isvd", "--json").records[0]["output"] == "f.decoded.tif"
    assert imgsvd.read("f.decoded.tif").pixels.dtype == np.float32
    assert cli("decompress", "f.isvd", "--json", "--skip-existing").records[0]["status"] == "skipped"


def test_decompress_measures_loss_of_lossy_format(cli, encoded):
    (record,) = cli("decompress", "a.png.isvd", "-o", "b.jpg", "--json").records
    expected = peak_signal_noise_ratio(imgsvd.decode(encoded).pixels, imgsvd.read("b.jpg").pixels)
    assert record["psnr"] == pytest.approx(expected)


def test_decompress_finds_only_isvd_files_in_directory(cli, encoded):
    records = cli("decompress", ".", "-o", "out", "--json").records
    assert [record["output"] for record in records] == ["out/a.png.decoded.png"]


@pytest.mark.parametrize(
    ("name", "cause"), [("a.png", "not an .isvd"), ("cut", "truncated"), ("empty", "empty")]
)
def test_decompress_reports_undecodable_file_in_one_line(cli, encoded, name, cause):
    Path("cut").write_bytes(encoded[:-9])
    Path("empty").touch()
    result = cli("decompress", name)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert cause in line.removeprefix(f"error: {name}")


@pytest.mark.parametrize(
    ("frames", "frame_slice", "tag"),
    [("2:5", np.s_[2:5], "f2-5"), (":1", np.s_[:1], "f0-1"), ("7:", np.s_[7:], "f7-end")],
)
def test_decompress_slices_frames_and_keeps_calibration(cli, rng, frames, frame_slice, tag):
    movie = imgsvd.Picture(rng.integers(0, 999, (9, 8, 8), np.uint16), axes="TYX", spacing={"T": (2, "s")})
    Path("m.isvd").write_bytes(imgsvd.encode(movie))
    assert cli("decompress", "m.isvd", "--frames", frames).exit_code == 0
    decoded = imgsvd.read(f"m.decoded.{tag}.tif")
    np.testing.assert_array_equal(decoded.frames, movie.frames[frame_slice])
    assert decoded.spacing["T"] == (2, "s")


@pytest.mark.parametrize(
    ("args", "status", "remedy"),
    [
        ("--frames 5:2", 2, "0:10"),
        ("--frames 3", 2, "0:10"),
        ("--frames 4:9", 1, "indices start at 0"),
        ("--quality 90", 2, "--format jpg"),
    ],
)
def test_decompress_invalid_options_name_remedy(cli, encoded, args, status, remedy):
    result = cli("decompress", "a.png.isvd", *args.split())
    assert result.exit_code == status
    assert remedy in result.stderr


@pytest.mark.parametrize("format", ["jpg", "webp", "avif"])
def test_decompress_quality_controls_size_and_measured_loss(cli, encoded, format):
    (low,), (high,) = (
        cli("decompress", "a.png.isvd", "--quality", quality, "-o", f"{quality}.{format}", "--json").records
        for quality in (30, 90)
    )
    assert low["output_bytes"] < high["output_bytes"]
    assert low["psnr"] < high["psnr"]
    errors = imgsvd.read(f"30.{format}").pixels - imgsvd.decode(encoded).pixels.astype(int)
    assert low["max_error"] == np.abs(errors).max()


def test_decompress_writes_ome_tiff_for_ome_suffix(cli, encoded):
    cli("decompress", "a.png.isvd", "-o", "b.ome.tif")
    with tifffile.TiffFile("b.ome.tif") as file:
        assert file.is_ome


@pytest.mark.parametrize("command", ["decompress", "info"])
def test_command_rejects_input_modified_while_chunks_are_read(cli, encoded, monkeypatch, command):
    open_container = decoder.open_container

    def open_changing_container(file):
        header, read_chunk = open_container(file)

        def modify_and_read_chunk(*args):
            os.utime("a.png.isvd", ns=(0, 0))
            return read_chunk(*args)

        return header, modify_and_read_chunk

    monkeypatch.setattr(decoder, "open_container", open_changing_container)
    result = cli(command, "a.png.isvd")
    assert result.exit_code == 1
    assert "error: a.png.isvd: the file was modified or truncated" in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["a.png", "a.png.isvd"]


def test_decompress_recover_writes_each_run_of_intact_frames(cli, rng):
    movie = rng.integers(0, 256, (10, 5, 6), "u1")
    parts = imgsvd.encode(movie, axes="TYX", chunks=(2, 5, 6)).split(b"\x89SVD\3")
    Path("a.isvd").write_bytes(b"\x89SVD\3".join([b"damaged", *parts[2:3], *parts[4:6], parts[6][:30]]))
    for command in "decompress", "info":
        assert "--recover" in cli(command, "a.isvd").stderr
    result = cli("decompress", "a.isvd", "--recover", "--json")
    assert result.exit_code == 0
    assert "2 of 8 frames are in damaged or absent chunks: 2:4" in result.stderr
    assert [record["output"] for record in result.records] == ["a.decoded.f0-2.tif", "a.decoded.f4-8.tif"]
    assert np.array_equal(imgsvd.read("a.decoded.f4-8.tif"), movie[4:8])
    assert "add --frames" in cli("decompress", "a.isvd", "--recover", "-o", "-").stderr
    assert "no frame is intact" in cli("decompress", "a.isvd", "--recover", "--frames", "2:3").stderr
    cli("decompress", "a.isvd", "--recover", "--frames", "5:", "-o", "end.npy")
    assert np.array_equal(np.load("end.npy"), movie[5:8])
