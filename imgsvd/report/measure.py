"""Errors, Eckart–Young bounds, quality metrics and file sizes for each rank and channel of an image."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from imgsvd.image import metrics
from imgsvd.image.picture import Picture
from imgsvd.linalg.bounds import BoundChecks
from imgsvd.lowrank.color import ColorSpace, convert_samples
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.lowrank.sweep import (
    RankSweep,
    collect_bound_checks,
    compute_total_energy_fraction,
    count_stored_values,
    list_channel_labels,
)
from imgsvd.report.comparison import BasicComparison, EncodedFile, choose_comparison
from imgsvd.report.methods import SVD_METHOD, Method, MethodResult, apply_method
from imgsvd.report.source import ImageSource
from imgsvd.utils.arrays import Array
from imgsvd.utils.errors import ImgsvdError

ALL_CHANNELS = "all"


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One rank of one channel, or of the whole image if `channel` is "all".

    A value that does not apply is None.

    Attributes
    ----------
    file, frame, channel
        The path as it was passed; the frame index in a stack; the channel's name or number, or "all".
    rank, centered, energy
        The rank; whether column means were subtracted first; the retained fraction of Σσ².
    frobenius_error, frobenius_bound, spectral_error, spectral_bound
        The error of the float rank-r matrix and its Eckart–Young bound, in each norm.
    psnr, rmse, max_error, peak, ssim
        The quality of the approximation after rounding and clipping to the image's dtype.
    stored_numbers
        The number of values in the factors, r(m + n + 1). It is not a file size.
    source_bytes, isvd_bytes, png_bytes, patch_bytes, jpeg_bytes
        On the "all" row, the sizes of encoded files: the input; this rank as .isvd and as PNG; the patch
        method and JPEG at the same PSNR.
    method
        "svd", or a name in `methods`. The latter's `energy` is 1 − ‖error‖² / ‖A‖², and it has no sizes.
    isvd_psnr, patch_psnr, jpeg_psnr
        The PSNR to which each of those files decodes.
    clipped_fraction
        The fraction of the SVD's rank-r samples that are clipped to the range of the dtype.
    color_space
        "rgb" or "ycbcr". The "all" row of the latter pools the errors and bounds of Y, Cb and Cr, but its
        quality and `clipped_fraction` are those of the RGB pixels.
    """

    file: str | None
    frame: int | None
    channel: str
    rank: int
    centered: bool
    energy: float
    frobenius_error: float
    frobenius_bound: float
    spectral_error: float
    spectral_bound: float
    psnr: float
    rmse: float
    peak: float
    stored_numbers: int | None
    source_bytes: int | None = None
    isvd_bytes: int | None = None
    png_bytes: int | None = None
    ssim: float | None = None
    patch_bytes: int | None = None
    jpeg_bytes: int | None = None
    max_error: float
    method: str = SVD_METHOD
    isvd_psnr: float | None = None
    patch_psnr: float | None = None
    jpeg_psnr: float | None = None
    clipped_fraction: float | None = None
    color_space: ColorSpace = "rgb"


@dataclass(frozen=True, kw_only=True)
class EstimatedMeasurement(Measurement):
    """A measurement of a large image for a page or plot, in which `estimated_columns` are estimates."""

    estimated_columns: tuple[str, ...]


MEASUREMENT_COLUMNS = tuple(field.name for field in fields(Measurement))


def validate_data_range(data_range: object) -> None:
    """Raise `ImgsvdError` unless `data_range` is None or a positive, finite number."""
    if data_range is not None and not (isinstance(data_range, Real) and 0 < float(data_range) < math.inf):
        raise ImgsvdError(f"data_range must be a positive number, got {data_range!r}; for example 255 or 1.0")


def measure_sweep(
    source: ImageSource,
    sweep: RankSweep,
    *,
    compare: bool,
    estimate: bool = False,
    methods: Mapping[str, Method] | None = None,
    data_range: float | None = None,
) -> list[Measurement]:
    """Return the rows of `measure` for `sweep`. With `estimate`, a large image is compared on a sample."""
    comparison = choose_comparison(sweep.picture, compare=compare, estimate=estimate)
    measurer = _StepMeasurer(source, comparison, comparison.peak if data_range is None else float(data_range))
    checks = collect_bound_checks(sweep)
    rows_by_step = sweep.map_steps(lambda index: measurer.measure_svd(sweep.steps[index], checks[index]))
    # These run outside the thread pool: the patch method uses the most memory, and a user's method need not
    # be thread-safe.
    psnrs = [metrics.compute_psnr(rows[-1].rmse, comparison.peak) for rows in rows_by_step]
    for rows, file in zip(rows_by_step, comparison.measure_patch_files(psnrs), strict=True):
        rows[-1] = replace(rows[-1], **measurer.get_file_columns("patch", file))
    norms = [spectrum.norm for spectrum in sweep.leading_spectra]
    for rows, step, step_checks in zip(rows_by_step, sweep.steps, checks, strict=True):
        for name, method in (methods or {}).items():
            rows += measurer.measure_method(name, step, apply_method(name, method, step, step_checks), norms)
    measurements = [row for rows in rows_by_step for row in rows]
    if columns := comparison.ESTIMATED_COLUMNS:
        return [EstimatedMeasurement(**asdict(row), estimated_columns=columns) for row in measurements]
    return measurements


def select_total_rows(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Return the `measurements` that cover a whole image, whose channel is "all"."""
    return [row for row in measurements if row.channel == ALL_CHANNELS]


def is_estimate(row: Measurement, column: str) -> bool:
    return isinstance(row, EstimatedMeasurement) and column in row.estimated_columns


class _StepMeasurer(NamedTuple):
    """Builds the rows of `source`, with PSNR and SSIM relative to `peak`."""

    source: ImageSource
    comparison: BasicComparison
    peak: float

    def measure_svd(self, step: Decomposition, checks: Sequence[BoundChecks]) -> list[Measurement]:
        comparison, value_counts = self.comparison, count_stored_values(step)
        reconstruction, clipped_fractions = step.to_picture(), step.compute_clipped_fractions()
        *channel_rows, total_row = self._build_rows(step, reconstruction, checks)
        jpeg_file = comparison.measure_jpeg_file(metrics.compute_psnr(total_row.rmse, comparison.peak))
        total_row = replace(
            total_row,
            energy=compute_total_energy_fraction(step),
            stored_numbers=sum(value_counts),
            clipped_fraction=fmean(clipped_fractions),
            source_bytes=self.source.file_size,
            png_bytes=comparison.measure_png_size(reconstruction),
            **self.get_file_columns("isvd", comparison.measure_isvd_file(step, total_row.rmse)),
            **self.get_file_columns("jpeg", jpeg_file),
        )
        is_rgb = step.color_space == "rgb"
        channel_rows = [
            replace(row, stored_numbers=count, clipped_fraction=fraction if is_rgb else None)
            for row, count, fraction in zip(channel_rows, value_counts, clipped_fractions, strict=True)
        ]
        return [*channel_rows, total_row]

    def measure_method(
        self, name: str, step: Decomposition, result: MethodResult, norms: Sequence[float]
    ) -> list[Measurement]:
        """Return the rows of the method `name`. `norms` has the Frobenius norm of each channel."""
        rows = self._build_rows(step, result.reconstruction, result.checks)
        return [
            replace(row, method=name, energy=1 - (ratio := row.frobenius_error / (norm or 1)) * ratio)
            for row, norm in zip(rows, [*norms, math.hypot(*norms)], strict=True)
        ]

    def get_file_columns(self, prefix: str, file: EncodedFile | None) -> dict[str, Any]:
        if file is None:
            return {}
        return {f"{prefix}_bytes": file.size, f"{prefix}_psnr": metrics.compute_psnr(file.rmse, self.peak)}

    def _build_rows(
        self, step: Decomposition, reconstruction: Picture, checks: Sequence[BoundChecks]
    ) -> list[Measurement]:
        """Return the errors and quality of `reconstruction` for each channel, and then for the image."""
        pair = step.source.color, reconstruction.color
        errors, ssim_values = zip(*self._compare_channels(*pair), strict=True)
        quality = metrics.ErrorStatistics.combine(errors).to_quality(self.peak)
        valid_ssim_values = [value for value in ssim_values if value is not None]
        if step.color_space != "rgb":
            converted = (convert_samples(color, step.color_space) for color in pair)
            errors, ssim_values = zip(*self._compare_channels(*converted), strict=True)
        ranks, energies = step.ranks, step.energies
        channel_rows = [
            Measurement(
                file=self.source.file,
                frame=frame,
                channel=f"channel {ALL_CHANNELS}" if channel == ALL_CHANNELS else channel,
                rank=ranks[index],
                centered=bool(step.centered),
                energy=energies[index],
                frobenius_error=float(checks[index].frobenius.error),
                frobenius_bound=float(checks[index].frobenius.bound),
                spectral_error=float(checks[index].spectral.error),
                spectral_bound=float(checks[index].spectral.bound),
                color_space=step.color_space,
                stored_numbers=None,
                ssim=ssim_values[index],
                **errors[index].to_quality(self.peak)._asdict(),
            )
            for index, (frame, channel) in enumerate(list_channel_labels(step.source, step.color_space))
        ]
        ssim = fmean(valid_ssim_values) if valid_ssim_values else None
        return [*channel_rows, replace(_pool_channel_rows(channel_rows), ssim=ssim, **quality._asdict())]

    def _compare_channels(
        self, original: Array, approximation: Array
    ) -> Iterable[tuple[metrics.ErrorStatistics, float | None]]:
        """Yield the errors and the SSIM of each channel of two (F, H, W, C) arrays, frame by frame."""
        mask, measure_ssim = self.comparison.picture.evaluation_mask, self.comparison.measure_ssim
        for frame, band in np.ndindex(len(original), original.shape[-1]):
            region, plane = np.s_[frame : frame + 1, ..., band : band + 1], np.s_[frame, ..., band]
            region_mask, plane_mask = (None, None) if mask is None else (mask[region], mask[plane])
            errors = metrics.compute_errors(original[region], approximation[region], region_mask)
            pair = original[plane], approximation[plane]
            yield errors, measure_ssim(*pair, self.peak, plane_mask) if measure_ssim else None


def _pool_channel_rows(channel_rows: Sequence[Measurement]) -> Measurement:
    """Pool `channel_rows` as a block-diagonal matrix: Frobenius norms add in squares, 2-norms by maximum."""
    return replace(
        channel_rows[0],
        frame=None,
        channel=ALL_CHANNELS,
        rank=max(row.rank for row in channel_rows),
        frobenius_error=math.hypot(*(row.frobenius_error for row in channel_rows)),
        frobenius_bound=math.hypot(*(row.frobenius_bound for row in channel_rows)),
        spectral_error=max(row.spectral_error for row in channel_rows),
        spectral_bound=max(row.spectral_bound for row in channel_rows),
    )
