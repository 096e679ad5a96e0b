import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import imgsvd
from imgsvd import ImgsvdError, Picture, compare_images
from imgsvd.report import differences


def test_compare_images_matches_scikit_image(photo):
    image = photo // 16 * 16
    result = compare_images(photo, image)
    assert result.psnr == pytest.approx(peak_signal_noise_ratio(photo, image))
    assert result.ssim == pytest.approx(structural_similarity(photo, image, channel_axis=-1))
    assert result.mean_error == pytest.approx(np.mean(image - photo.astype(float)))
    assert (result.max_error, result.is_ssim_estimated) == (15, False)
    expected = peak_signal_noise_ratio(photo, image, data_range=1000)
    assert compare_images(photo, image, data_range=1000).psnr == pytest.approx(expected)


def test_compare_images_matches_measure(thumbnail):
    result, row = (
        compare_images(thumbnail, imgsvd.decompose(thumbnail, rank=5)),
        imgsvd.measure(thumbnail, ranks=[5], compare=True)[-1],
    )
    assert (result.psnr, result.ssim, result.max_error) == pytest.approx((row.psnr, row.ssim, row.max_error))


@given(st.permutations("TZCYX"), st.sampled_from([20, 200, 10**6]), st.integers(0, 719))
def test_compare_images_locates_the_max_error_for_any_axes_and_block_size(axes, block_samples, flat_index):
    shape = [{"T": 2, "Z": 3, "C": 4, "Y": 5, "X": 6}[axis] for axis in axes]
    reference = np.arange(720.0).reshape(shape)
    image = reference + 0.5
    image.flat[flat_index] -= 9
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(differences, "BLOCK_SAMPLES", block_samples)
        result = compare_images(reference, image, axes="".join(axes))
    assert (result.max_error, result.max_error_index) == (8.5, np.unravel_index(flat_index, shape))
    assert result.rmse == pytest.approx(np.sqrt(np.mean((image - reference) ** 2)))
    assert result.mean_error == pytest.approx(np.mean(image - reference))


def test_compare_images_estimates_the_ssim_of_a_large_stack(photo, rng, monkeypatch):
    reference = np.stack([photo[row : row + 20, :20] for row in range(200)])
    image = reference + rng.normal(0, 5, reference.shape)
    expected = np.mean(
        [
            structural_similarity(a, b, channel_axis=-1, data_range=255)
            for a, b in zip(reference, image, strict=True)
        ]
    )
    monkeypatch.setattr(differences, "BLOCK_SAMPLES", 50_000)
    result = compare_images(reference, image)
    assert result.is_ssim_estimated
    assert result.ssim == pytest.approx(expected, abs=0.005)


def test_compare_images_excludes_missing_samples_and_counts_mismatches(rng):
    reference = rng.random((30, 30))
    image = reference + 0.001
    reference[0, :3], image[0, 1:5] = -9999, np.nan
    result = compare_images(Picture(reference, nodata=-9999), image)
    assert (result.missing_mismatch_count, result.dropped_metadata) == (3, ("NoData value",))
    assert (result.max_error, result.mean_error) == pytest.approx((0.001, 0.001))
    assert 0.9999 < result.ssim < 1


def test_compare_images_includes_alpha_in_the_max_error():
    reference = np.full((8, 8, 4), 200, np.uint8)
    image = reference.copy()
    image[2, 5, 3] = 100
    result = compare_images(reference, image)
    assert (result.max_error, result.max_error_index, result.rmse) == (100, (2, 5, 3), 0)


def test_compare_images_gives_an_array_the_axes_of_the_other_image(tmp_path, rng):
    cube = rng.random((9, 8, 7))
    np.save(tmp_path / "a.npy", cube)
    imgsvd.write(tmp_path / "a.isvd", cube, axes="CYX", spacing={"X": (1, "m")})
    for bare in cube, tmp_path / "a.npy":
        assert compare_images(bare, tmp_path / "a.isvd").max_error == 0
        assert compare_images(tmp_path / "a.isvd", bare).dropped_metadata == ("calibration",)


@pytest.mark.parametrize("shape", [(4, 6), (4, 5, 3), (9, 4, 5)])
def test_compare_images_reports_both_shapes(shape):
    with pytest.raises(ImgsvdError) as caught:
        compare_images(np.zeros((4, 5)), np.zeros(shape))
    assert "(4, 5)" in str(caught.value)
    assert str(shape) in str(caught.value)
