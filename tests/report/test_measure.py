import io
import math
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import imgsvd
from imgsvd import ImgsvdError, Picture, decompose, encode, measure
from imgsvd.lowrank.sweep import RankSweep
from imgsvd.report import comparison
from imgsvd.report.columns import build_image_tables
from imgsvd.report.comparison import JPEGSizeSearch
from imgsvd.report.measure import is_estimate, measure_sweep
from imgsvd.report.source import ImageSource
from imgsvd.report.ssim import compute_ssim, estimate_ssim


def test_measure_matches_closed_form_for_diagonal_matrix():
    gray, total_row = measure(np.diag([3.0, 2, 1]), ranks=[1])
    expected = {
        "file": None,
        "frame": None,
        "channel": "gray",
        "rank": 1,
        "centered": False,
        "energy": 9 / 14,
        "frobenius_error": math.sqrt(5),
        "frobenius_bound": math.sqrt(5),
        "spectral_error": 2,
        "spectral_bound": 2,
        "psnr": 10 * math.log10(9 / (5 / 9)),
        "rmse": math.sqrt(5 / 9),
        "peak": 3,
        "stored_numbers": 7,
    } | dict.fromkeys(["source_bytes", "isvd_bytes", "png_bytes", "ssim", "patch_bytes", "jpeg_bytes"])
    expected |= {"max_error": 2, "method": "svd"} | dict.fromkeys(["isvd_psnr", "patch_psnr", "jpeg_psnr"])
    expected |= {"clipped_fraction": 0, "color_space": "rgb"}
    assert list(asdict(gray)) == list(expected)
    assert asdict(gray) == pytest.approx(expected)
    assert asdict(total_row) == pytest.approx(
        expected | {"channel": "all", "isvd_bytes": total_row.isvd_bytes, "isvd_psnr": total_row.isvd_psnr}
    )


@pytest.mark.parametrize("center", [False, True])
def test_measure_matches_lapack(picture_variant, center):
    *channel_rows, total_row = measure(picture_variant, ranks=[4], center=center, solver="exact")
    matrices = np.moveaxis(picture_variant.color, -1, 1).reshape(-1, 60, 91).astype(float)
    values = np.linalg.svd(matrices - center * matrices.mean(axis=1, keepdims=True), compute_uv=False)
    for row, spectra in [*zip(channel_rows, values[:, None], strict=True), (total_row, values)]:
        assert (row.rank, row.centered) == (4, center)
        assert row.stored_numbers == len(spectra) * (4 * 152 + 91 * center)
        assert row.energy == pytest.approx((spectra[:, :4] ** 2).sum() / (spectra**2).sum(), rel=1e-9)
        assert [row.frobenius_error, row.frobenius_bound] == pytest.approx(
            [np.linalg.norm(spectra[:, 4:])] * 2, rel=1e-7, abs=0
        )
        assert [row.spectral_error, row.spectral_bound] == pytest.approx(
            [spectra[:, 4].max()] * 2, rel=1e-7, abs=0
        )


def test_measure_computes_psnr_of_visible_reconstructed_pixels(picture_variant):
    *channel_rows, total_row = measure(picture_variant, ranks=[4])
    mask = ... if picture_variant.alpha is None else picture_variant.alpha > 0
    reconstruction = decompose(picture_variant, rank=4).to_picture()
    original, approximation = (
        picture.color[mask].astype(float) for picture in (picture_variant, reconstruction)
    )
    peak = 255 if picture_variant.pixels.itemsize == 1 else np.ptp(original)
    assert total_row.peak == peak
    assert total_row.psnr == pytest.approx(peak_signal_noise_ratio(original, approximation, data_range=peak))
    assert (
        total_row.max_error
        == max(row.max_error for row in channel_rows)
        == np.abs(original - approximation).max()
    )
    assert total_row.rmse**2 == pytest.approx(np.mean([row.rmse**2 for row in channel_rows]), rel=1e-7, abs=0)


def test_measure_sizes_match_encoded_files(thumbnail, tmp_path):
    path = tmp_path / "cat.bmp"
    Image.fromarray(thumbnail).save(path)
    *channel_rows, total_row = measure(path, ranks=[6], compare=True)
    reconstruction = decompose(imgsvd.read(path), rank=6).to_picture()
    imgsvd.write(tmp_path / "rebuilt.png", reconstruction)
    assert (total_row.file, total_row.source_bytes) == (str(path), path.stat().st_size)
    assert total_row.isvd_bytes == len(encode(imgsvd.read(path), rank=6))
    assert total_row.png_bytes == (tmp_path / "rebuilt.png").stat().st_size
    assert total_row.patch_bytes == len(encode(imgsvd.read(path), psnr=total_row.psnr))
    assert total_row.ssim == pytest.approx(
        structural_similarity(thumbnail, reconstruction.pixels, channel_axis=-1)
    )
    assert {(row.isvd_bytes, row.png_bytes, row.source_bytes, row.jpeg_bytes) for row in channel_rows} == {
        (None,) * 4
    }


def test_measure_selects_rank_per_channel_for_energy(thumbnail):
    pixels = np.dstack([thumbnail[..., 0], np.full_like(thumbnail[..., 0], 9), thumbnail[..., 2]])
    *channel_rows, total_row = measure(pixels, energies=[0.995])
    assert tuple(row.rank for row in channel_rows) == decompose(pixels, energy=0.995).ranks
    assert channel_rows[1].rank == 1 < channel_rows[0].rank < channel_rows[2].rank == total_row.rank
    assert total_row.frobenius_error == pytest.approx(
        np.linalg.norm(pixels - decompose(pixels, energy=0.995).approximation())
    )


def test_measure_orders_rows_by_rank_then_frame(thumbnail):
    rows = measure(Picture(np.moveaxis(thumbnail, -1, 0)[:2], is_stack=True), ranks=iter([5, 2, 5]))
    assert [(row.rank, row.frame, row.channel) for row in rows] == [
        (rank, *label) for rank in (5, 2) for label in [(0, "gray"), (1, "gray"), (None, "all")]
    ]


def test_measure_clamps_rank_to_shorter_side(thumbnail):
    total_row = measure(thumbnail, ranks=[999], compare=True)[-1]
    assert (total_row.rank, total_row.psnr, total_row.frobenius_bound, total_row.ssim) == (
        60,
        math.inf,
        0,
        pytest.approx(1),
    )
    assert total_row.patch_bytes is total_row.jpeg_bytes is None


def test_jpeg_search_supports_only_single_opaque_8_bit_images(picture_variant):
    is_supported = (
        picture_variant.pixels.dtype == np.uint8
        and not picture_variant.has_alpha
        and not picture_variant.is_stack
    )
    assert (JPEGSizeSearch(picture_variant).find_file(30) is not None) == is_supported


@pytest.mark.parametrize("profile_bytes", [0, 3000, 70000])
def test_jpeg_search_finds_lowest_quality_that_reaches_psnr(thumbnail, profile_bytes):
    def encode_with_pillow(quality):
        file = io.BytesIO()
        Image.fromarray(thumbnail).save(
            file, "JPEG", quality=quality, optimize=True, icc_profile=bytes(profile_bytes)
        )
        return file.tell(), peak_signal_noise_ratio(thumbnail, np.asarray(Image.open(file)))

    sizes = JPEGSizeSearch(Picture(thumbnail, icc_profile=bytes(profile_bytes)))
    assert sizes.find_file(30).size == next(
        size for size, psnr in map(encode_with_pillow, range(1, 101)) if psnr >= 30
    )
    assert sizes.find_file(encode_with_pillow(100)[1] + 1).size > 0
    assert sizes.find_file(90) is None


@pytest.mark.parametrize("shape", [(7, 7), (206, 207), (300, 451)])
def test_compute_ssim_matches_scikit_image(photo, shape):
    a = photo[: shape[0], : shape[1], 0]
    assert compute_ssim(a, a // 16 * 16, 255) == pytest.approx(
        structural_similarity(a, a // 16 * 16), rel=1e-10
    )


def test_compute_ssim_skips_masked_pixels_and_tiny_images(thumbnail):
    a, mask = thumbnail[..., 0], np.broadcast_to(np.arange(91) > 40, (60, 91))
    assert compute_ssim(a, np.where(np.arange(91) > 30, a, 0), 255, mask) == pytest.approx(1)
    assert compute_ssim(a[:6], a[:6], 255) is None


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=9)), st.integers(1, 9), st.booleans())
def test_measure_errors_equal_bounds_for_any_matrix(pixels, rank, center):
    total_row = measure(pixels, ranks=[rank], center=center)[-1]
    assert total_row.frobenius_error == pytest.approx(total_row.frobenius_bound, rel=1e-4, abs=1e-8)
    assert total_row.spectral_error == pytest.approx(total_row.spectral_bound, rel=1e-2, abs=1e-8)
    assert 0 < total_row.energy <= 1


def test_compute_ssim_is_accurate_with_large_offset(thumbnail):
    a, b = thumbnail[..., 0].astype(float), thumbnail[..., 0] // 32 * 32.0
    expected = structural_similarity(a + 1e6, b + 1e6, data_range=255)
    assert compute_ssim(a + 1e13, b + 1e13, 255) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("missing_value", [np.nan, np.inf, -9999])
def test_measure_rejects_missing_samples_before_solving(thumbnail, missing_value, solves):
    pixels = thumbnail[..., 0].astype(float)
    pixels[3, 4] = missing_value
    with pytest.raises(ImgsvdError, match="missing"):
        measure(Picture(pixels, nodata=-9999))
    assert not solves


def test_measure_reuses_factors_of_decomposition(thumbnail, solves):
    factors = decompose(thumbnail, rank=12, center=True)
    solves.clear()
    assert [(row.rank, row.centered) for row in measure(factors, ranks=[3, 12])[3::4]] == [
        (3, True),
        (12, True),
    ]
    assert not solves
    with pytest.raises(ImgsvdError, match="pass center=True to decompose"):
        measure(decompose(thumbnail, rank=2), center=True)


def test_measure_is_independent_of_axis_order(thumbnail):
    stack = np.stack([thumbnail, thumbnail[::-1]]).astype(np.uint16)
    interleaved, planar = Picture(stack, axes="TYXC"), Picture(stack.transpose(3, 0, 2, 1), axes="CTXY")
    for a, b in zip(measure(interleaved, ranks=[3]), measure(planar, ranks=[3]), strict=True):
        assert (a.frame, a.psnr, a.max_error) == (b.frame, pytest.approx(b.psnr), b.max_error)


def test_measure_sweep_estimates_are_flagged_and_near_exact_values(photo, monkeypatch):
    monkeypatch.setattr(comparison, "LARGE_PIXEL_COUNT", 1000)
    monkeypatch.setattr(comparison, "SAMPLE_STRIP_SPACING", 2)
    source = ImageSource(Picture(photo))
    sweep = RankSweep(source.picture, ranks=[30])
    estimated, exact = (
        asdict(measure_sweep(source, sweep, compare=True, estimate=estimate)[-1])
        for estimate in (True, False)
    )
    tolerances = {"ssim": 0.01, "isvd_bytes": 0.05, "png_bytes": 0.1, "jpeg_bytes": 0.3, "patch_bytes": 0.4}
    tolerances |= dict.fromkeys(["isvd_psnr", "patch_psnr", "jpeg_psnr"], 0.02)
    assert set(estimated.pop("estimated_columns")) == set(tolerances)
    for name, value in exact.items():
        assert estimated[name] == value or estimated[name] == pytest.approx(
            value, rel=tolerances.get(name, 1e-5)
        )


def test_measure_sweep_limits_diagram_estimates_to_lossless_size(rng, monkeypatch):
    monkeypatch.setattr(comparison, "LARGE_PIXEL_COUNT", 1000)
    source = ImageSource(Picture(rng.integers(0, 2, (120, 150), np.uint8) * np.uint8(255)))
    total_row = measure_sweep(source, RankSweep(source.picture, ranks=[100]), compare=True, estimate=True)[-1]
    assert total_row.isvd_bytes == total_row.patch_bytes == len(encode(source.picture, max_error=0))


def test_measure_never_estimates(thumbnail, monkeypatch):
    monkeypatch.setattr(comparison, "LARGE_PIXEL_COUNT", 1000)
    assert not is_estimate(measure(thumbnail, ranks=[2], compare=True)[-1], "ssim")


def test_estimate_ssim_approximates_scikit_image(thumbnail):
    a = thumbnail[..., 0]
    assert estimate_ssim(a, a // 32 * 32, 255) == pytest.approx(
        structural_similarity(a, a // 32 * 32), abs=0.002
    )


def test_estimate_ssim_skips_masked_pixels_and_thin_images(photo):
    a, mask = photo[..., 0], np.broadcast_to(np.arange(451) > 200, (300, 451))
    assert estimate_ssim(a, np.where(np.arange(451) > 190, a, 0), 255, mask) == pytest.approx(1)
    assert estimate_ssim(a[:6], a[:6], 255) is None


def test_measure_distinguishes_channel_named_all_from_total_row(thumbnail):
    rows = measure(Picture(thumbnail, channel_names=("all", "some", "none")), ranks=[2])
    assert [row.channel for row in rows] == ["channel all", "some", "none", "all"]


def test_measure_reports_psnr_of_decoded_files(thumbnail):
    row = measure(thumbnail, ranks=[1], compare=True)[-1]
    file = io.BytesIO()
    Image.fromarray(thumbnail).save(file, "JPEG", quality=1, optimize=True)
    assert row.jpeg_bytes == file.tell()
    decoded = {
        "jpeg_psnr": Image.open(file),
        "isvd_psnr": imgsvd.decode(encode(thumbnail, rank=1)),
        "patch_psnr": imgsvd.decode(encode(thumbnail, psnr=row.psnr)),
    }
    for column, image in decoded.items():
        assert getattr(row, column) == pytest.approx(peak_signal_noise_ratio(thumbnail, np.asarray(image)))


def test_measure_data_range_changes_metrics_but_not_sizes(thumbnail):
    row, default = (measure(thumbnail, ranks=[6], compare=True, data_range=peak)[-1] for peak in (1023, None))
    pixels = decompose(thumbnail, rank=6).to_picture().pixels
    assert row.peak == 1023
    assert row.psnr == pytest.approx(peak_signal_noise_ratio(thumbnail, pixels, data_range=1023))
    assert row.ssim == pytest.approx(
        structural_similarity(thumbnail, pixels, data_range=1023, channel_axis=-1)
    )
    assert (row.jpeg_bytes, row.patch_bytes) == (default.jpeg_bytes, default.patch_bytes)
    assert row.jpeg_psnr - row.psnr == pytest.approx(default.jpeg_psnr - default.psnr)


@pytest.mark.parametrize("data_range", [0, -1, math.nan, math.inf, "255", (0, 255)])
def test_measure_rejects_invalid_data_range(thumbnail, data_range):
    with pytest.raises(ImgsvdError, match="data_range must be"):
        measure(thumbnail, data_range=data_range)


@pytest.mark.parametrize(("rank", "expected"), [(1, "∞"), (2, "exact")])
def test_table_prints_exact_only_without_residual(rank, expected):
    quality_table, _ = build_image_tables(measure(np.array([[1, 2], [3, 4], [5, 7]]), ranks=[rank]))
    assert quality_table.columns[1].format_cell(quality_table.rows[0]) == expected


def test_measure_reports_clipped_fraction(thumbnail):
    pixels = np.where(thumbnail > 128, 255, 0).astype(np.uint8)
    rounded = np.rint(decompose(pixels, rank=3).approximation())
    fractions = ((rounded < 0) | (rounded > 255)).mean(axis=(0, 1))
    assert fractions.any()
    assert [row.clipped_fraction for row in measure(pixels, ranks=[3])] == pytest.approx(
        [*fractions, fractions.mean()]
    )


@pytest.mark.parametrize(
    ("name", "keyword", "value"), [("ranks", "rank", "auto"), ("relative_errors", "relative_error", 0.05)]
)
def test_measure_selects_ranks_as_decompose_does(thumbnail, name, keyword, value):
    rows = measure(thumbnail, **{name: [value]})
    assert tuple(row.rank for row in rows[:-1]) == decompose(thumbnail, **{keyword: value}).ranks


def test_measure_describes_ycbcr_channels_and_rgb_pixels(thumbnail):
    factors = decompose(thumbnail, rank=(12, 3, 3), color_space="ycbcr")
    methods = {"exact": lambda matrix, rank: imgsvd.truncated_svd(matrix, rank=rank, solver="exact")}
    rows = measure(factors, ranks=[12], compare=True, methods=methods)
    assert [(row.channel, row.rank) for row in rows[:4]] == [("Y", 12), ("Cb", 3), ("Cr", 3), ("all", 12)]
    pixels = factors.to_picture().pixels
    luma, approximate_luma = (image @ [0.299, 0.587, 0.114] for image in (thumbnail, pixels))
    assert rows[0].frobenius_bound == pytest.approx(np.linalg.norm(np.linalg.svd(luma)[1][12:]))
    assert rows[0].psnr == pytest.approx(peak_signal_noise_ratio(luma, approximate_luma, data_range=255))
    assert rows[3].ssim == pytest.approx(structural_similarity(thumbnail, pixels, channel_axis=-1))
    assert [rows[3].psnr, rows[7].psnr] == pytest.approx(
        [peak_signal_noise_ratio(thumbnail, pixels)] * 2, abs=0.01
    )
    assert rows[3].isvd_bytes == len(encode(factors))
