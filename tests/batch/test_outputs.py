import os

import pytest
import tifffile

import imgsvd
from imgsvd import ImgsvdError
from imgsvd.batch.outputs import validate_existing_output


@pytest.mark.parametrize(
    "extension", ["png", "jpg", "tif", "webp", "avif", "gif", "bmp", "ppm", "npy", "isvd"]
)
def test_validate_existing_output_rejects_truncated_image(tmp_path, thumbnail, extension):
    imgsvd.write(path := tmp_path / f"a.{extension}", thumbnail)
    validate_existing_output(path, 0)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ImgsvdError, match="is corrupt"):
        validate_existing_output(path, 0)


def test_validate_existing_output_rejects_truncated_compressed_tiff(tmp_path, thumbnail):
    tifffile.imwrite(path := tmp_path / "a.tif", thumbnail, compression="zlib")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ImgsvdError, match="is corrupt"):
        validate_existing_output(path, 0)


def test_validate_existing_output_accepts_time_rounded_by_file_system(tmp_path):
    (path := tmp_path / "a.csv").write_text("a")
    os.utime(path, (0, 10**9))
    validate_existing_output(path, 10**18 + 1_999_999_999)
    with pytest.raises(ImgsvdError, match="is older"):
        validate_existing_output(path, 10**18 + 2 * 10**9)


def test_validate_existing_output_accepts_array_with_unknown_axes(tmp_path, thumbnail):
    imgsvd.write(path := tmp_path / "a.npy", thumbnail.T, axes="CXY")
    validate_existing_output(path, 0)
