import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, Picture, codec
from imgsvd.lowrank.sweep import RankSweep, collect_bound_checks, list_channel_names
from tests.codec.reference_container import decode_file

RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.299, -0.587, 0.886], [0.701, -0.587, -0.114]])
RGB_TO_YCBCR /= [[1], [1.772], [1.402]]
YCBCR = {"rank": (8, 3, 2), "color_space": "ycbcr"}


@pytest.fixture(scope="module")
def photo():
    return imgsvd.read("samples/chelsea.png").pixels[60:252:3, 100:340:3].copy()


def compute_rmse(picture, original):
    mask = True if original.missing is None else ~original.missing
    return np.sqrt(np.mean((picture.pixels.astype(float) - original.pixels) ** 2, where=mask))


def make_variant(photo, name):
    mask = np.random.default_rng(0).random(photo.shape) < 0.1
    return {
        "uint8": Picture(photo),
        "uint16": Picture(photo * np.uint16(257)),
        "int16": Picture(photo.astype("i2") * 100 - 20000),
        "float32": Picture(photo * np.float32(1e-9)),
        "alpha": Picture(np.dstack([photo, photo[..., 0] | 1])),
        "stack": Picture(np.stack([photo, photo[::-1, :, ::-1]]), is_stack=True),
        "planar": Picture(np.moveaxis(photo, -1, 0), axes="CYX"),
        "nan": Picture(np.where(mask, np.nan, photo)),
        "nodata": Picture(np.where(mask[..., :1], -9999, photo.astype("i2")), nodata=-9999),
    }[name]


def test_decompose_in_ycbcr_matches_numpy(photo):
    planes = []
    for plane, rank in zip(np.moveaxis(photo @ RGB_TO_YCBCR.T, -1, 0), YCBCR["rank"], strict=True):
        u, s, vt = np.linalg.svd(plane)
        planes.append(u[:, :rank] * s[:rank] @ vt[:rank])
    actual = imgsvd.decompose(photo, **YCBCR, solver="exact")
    assert (actual.ranks, actual.color_space) == ((8, 3, 2), "ycbcr")
    np.testing.assert_allclose(actual.approximation() @ RGB_TO_YCBCR.T, np.dstack(planes), atol=1e-7)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    "name", ["uint8", "uint16", "int16", "float32", "alpha", "stack", "planar", "nan", "nodata"]
)
def test_encode_in_ycbcr_loses_at_most_a_tenth_of_a_decibel(photo, name, center):
    picture = make_variant(photo, name)
    decomposition = imgsvd.decompose(picture, **YCBCR, center=center)
    data = imgsvd.encode(decomposition)
    decoded, header = imgsvd.decode(data), codec.verify_bytes(data)
    assert (data[4], header.method, header.target) == (3, "rank", codec.Target(**YCBCR, center=center))
    rmse = compute_rmse(decomposition.to_picture(), picture)
    assert rmse < 0.1 * np.ptp(picture.color[np.isfinite(picture.color) & (picture.color != -9999)])
    assert compute_rmse(decoded, picture) <= rmse * 10 ** (0.1 / 20)
    np.testing.assert_array_equal(decoded.missing, picture.missing)
    np.testing.assert_array_equal(decoded.alpha, picture.alpha)
    expected = compute_rmse(decomposition.truncate(rank=2).to_picture(), picture)
    assert compute_rmse(imgsvd.decode(data, rank=2), picture) == pytest.approx(expected, rel=0.03)
    if center and name in ("uint8", "stack"):
        np.testing.assert_allclose(decode_file(data).data.astype(int), decoded.pixels, atol=1)


def test_decompose_in_ycbcr_uses_the_valid_samples_of_incomplete_pixels(photo):
    mask = np.random.default_rng(0).integers(3, size=(*photo.shape[:2], 1)) == np.arange(3)
    picture = Picture(photo, mask=mask)
    complete = compute_rmse(imgsvd.decompose(photo, **YCBCR).to_picture(), picture)
    assert compute_rmse(imgsvd.decompose(picture, **YCBCR).to_picture(), picture) < 1.15 * complete


def test_decompose_in_ycbcr_keeps_gray_pixels_gray(photo):
    decomposition = imgsvd.decompose(photo[..., [0, 0, 0]], energy=0.999, color_space="ycbcr")
    assert decomposition.ranks[1:] == (1, 1)
    assert not np.ptp(imgsvd.decode(imgsvd.encode(decomposition)).pixels, axis=-1).any()


@pytest.mark.parametrize(
    "target",
    [
        {"rank": 5},
        {"energy": 0.99},
        {"rank": "auto"},
        {"rank": [5, 4, 3]},
        {"relative_error": 1e-05},
        {"energy": 0.99, "color_space": "ycbcr"},
    ],
)
def test_encode_records_the_target(photo, target):
    data = imgsvd.encode(photo, **target)
    header = codec.verify_bytes(data)
    assert (data[4], header.target) == (3, codec.Target(**target))
    assert header.ranks == imgsvd.decompose(photo, **target).ranks


@pytest.mark.parametrize(
    ("keyword", "name", "values"),
    [
        ("ranks", "rank", [2, "auto", (30, 1, 2)]),
        ("ranks", "rank", ["auto"]),
        ("relative_errors", "relative_error", [0.2, 0.05]),
        ("relative_errors", "relative_error", [0.2, 1e-9, 5e-4]),
    ],
)
def test_sweep_and_truncate_select_the_ranks_of_decompose(photo, keyword, name, values):
    sweep = RankSweep(Picture(photo), **{keyword: values}, color_space="ycbcr")
    for value, step in zip(values, sweep.steps, strict=True):
        expected = imgsvd.decompose(photo, **{name: value}, color_space="ycbcr").ranks
        assert step.ranks == sweep.decomposition.truncate(**{name: value}).ranks == expected
    for check in collect_bound_checks(sweep)[0]:
        assert check.frobenius.error == pytest.approx(check.frobenius.bound, rel=1e-3)
    assert list_channel_names(sweep.picture, "ycbcr") == ["Y", "Cb", "Cr"]


@pytest.mark.parametrize("color_space", ["rgb", "ycbcr"])
def test_compute_clipped_fractions_counts_valid_samples_outside_the_range(photo, color_space):
    mask = np.random.default_rng(0).random(photo.shape) < 0.1
    picture = Picture((photo > 110) * np.uint8(255), mask=mask)
    decomposition = imgsvd.decompose(picture, rank=4, color_space=color_space)
    values = np.rint(decomposition.approximation())
    expected = np.mean((values < 0) | (values > 255), axis=(0, 1), where=~mask)
    assert decomposition.compute_clipped_fractions() == pytest.approx(expected)
    assert imgsvd.decompose(photo / 255, rank=4).compute_clipped_fractions() == (0, 0, 0)


def test_invalid_channel_options_raise(photo):
    decomposition = imgsvd.decompose(photo, **YCBCR)
    for call, message in [
        (lambda: imgsvd.decompose(photo, rank=(4, 2)), "each of the 3 color channels"),
        (lambda: imgsvd.decompose(photo, rank=(4, 0, 1)), "at least 1, got 0"),
        (lambda: imgsvd.decompose(photo, rank=()), "at least 1"),
        (lambda: imgsvd.decompose(photo, rank=(4, 2, 1), energy=0.9), "exactly one"),
        (lambda: imgsvd.decompose(photo, rank=4, color_space="lab"), "'rgb' or 'ycbcr'"),
        (lambda: imgsvd.decompose(photo[..., 0], rank=4, color_space="ycbcr"), "3 color channels, got 1"),
        (lambda: imgsvd.encode(photo, quality=80, color_space="ycbcr"), "color_space goes with"),
        (lambda: decomposition.truncate(rank=(8, 4, 2)), "rank 3, got 4"),
        (lambda: decomposition.truncate(relative_error=0.01), "relative_error=0.01 needs more"),
    ]:
        with pytest.raises(ImgsvdError, match=message):
            call()


def test_decode_lowers_each_rank_of_a_losslessly_stored_decomposition(photo):
    data = imgsvd.encode(photo[:8], rank=8, color_space="ycbcr")
    expected = imgsvd.decompose(photo[:8], rank=(3, 1, 1), color_space="ycbcr").to_picture()
    assert codec.verify_bytes(data).method == "lossless"
    np.testing.assert_array_equal(imgsvd.decode(data, rank=(3, 1, 1)), expected)
    with pytest.raises(ImgsvdError, match="give an integer"):
        imgsvd.decode(data, rank="auto")
