import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, codec


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "slow"}, "effort must be one of fast, normal, got 'slow'"),
        ({"max_error": 1, "error_unit": "sigma"}, "error_unit must be one of"),
        ({"error_unit": "noise"}, "error_unit goes with max_error or rmse, got no target"),
        ({"psnr": 40, "error_unit": "range"}, "error_unit goes with max_error or rmse, got psnr"),
        ({"rank": 3, "effort": "fast"}, "effort goes with"),
        ({"size": 900, "chunks": (1, 8, 8)}, "chunks goes with"),
        ({"chunks": 8}, "chunks must be positive integers"),
        ({"chunks": (1, 0, 8)}, "chunks must be positive integers"),
        ({"chunks": (8, 8)}, "a length for each of the axes TZCYX"),
        ({"chunks": (1, 1, 1, 8, 8)}, "a chunk holds all 2 channels"),
        ({"chunks": (2, 1, 2, 8, 8)}, "give 3 for Z, or 1 for the axes before it"),
    ],
)
def test_encode_rejects_invalid_options(options, message):
    with pytest.raises(ImgsvdError, match=message):
        imgsvd.encode(np.zeros((4, 3, 2, 16, 16), "u2"), axes="TZCYX", **options)


def test_encode_rejects_chunks_over_the_sample_limit():
    with pytest.raises(ImgsvdError, match="at most 8,388,608 samples"):
        imgsvd.encode(np.zeros((9, 1024, 1024), "u1"), chunks=(9, 1024, 1024), max_error=1)


@pytest.mark.parametrize(
    ("axes", "shape", "chunks", "expected"),
    [
        ("TYX", (10, 20, 30), (4, 8, 99), (4, 8, 30)),
        ("YX", (20, 30), (8, 16), (8, 16)),
        ("YXC", (20, 30, 6), (8, 16, 6), (8, 16, 6)),
        ("TZYX", (4, 3, 20, 30), (2, 3, 20, 16), (2, 3, 20, 16)),
        ("TYXC", (10, 20, 30, 3), (5, 10, 10), (5, 10, 10, 3)),
    ],
)
def test_write_uses_requested_chunks(tmp_path, rng, axes, shape, chunks, expected):
    samples = rng.integers(1000, size=shape, dtype="u2")
    imgsvd.write(tmp_path / "a.isvd", samples, axes=axes, chunks=chunks, max_error=3)
    with imgsvd.open(tmp_path / "a.isvd") as lazy:
        assert lazy.chunks == expected
        assert np.abs(lazy[...] - samples.astype(int)).max() == 3


@pytest.mark.parametrize(
    "target",
    [{"max_error": 9}, {"rmse": 4}, {"psnr": 28}, {"size": 400}, {"rank": 4}, {"quality": 40}],
    ids=str,
)
def test_decoded_samples_stay_within_input_range(target):
    y, x = np.mgrid[:64, :64]
    field = np.clip(120 + 200 * np.sin(x / 7 + y / 9) * np.cos(y / 5 + x * y / 900), 50, 200)
    for dtype in ("u1",) if "quality" in target else ("u1", "f4"):
        data = imgsvd.encode(field.astype(dtype), **target)
        decoded = imgsvd.decode(data).pixels
        assert codec.verify_bytes(data).method != "lossless"
        assert 50 <= decoded.min() <= decoded.max() <= 200
