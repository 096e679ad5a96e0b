"""The measurement of `Target.error_unit`: the range of the samples, or the noise of each channel."""

from dataclasses import replace

import numpy as np

from imgsvd.codec.outliers import MIN_DISTANCE, find_outliers
from imgsvd.codec.target import Target
from imgsvd.image.picture import Picture
from imgsvd.image.samples import merge_masks, select_valid_samples
from imgsvd.image.stream import Stream
from imgsvd.utils.blocks import split_evenly
from imgsvd.utils.errors import ImgsvdError, warn
from imgsvd.utils.progress import track_progress


def measure_error_unit(stream: Stream, target: Target) -> Target:
    """Return `target` with the `unit_values` of `stream`, unless it has them or needs none."""
    if target.error_unit == "absolute" or target.is_lossless or target.unit_values:
        return target
    values = _measure_range(stream) if target.error_unit == "range" else _estimate_noise(stream)
    return replace(target, unit_values=values[:1] if len(set(values)) == 1 else values)


def _measure_range(stream: Stream) -> tuple[float, ...]:
    """Return the maximum minus the minimum of the valid color samples, which is 0 if there are none."""
    limits, inlier_limits = list[float](), list[float]()
    for block in track_progress(stream.split_blocks(), "range"):
        picture = stream.read_picture(*block)
        color, missing = picture.color, picture.missing_color
        if (valid := select_valid_samples(color, missing)).size:
            limits += [valid.min().item(), valid.max().item()]
            if (outliers := find_outliers(color, missing)) is None:
                inlier_limits += limits[-2:]
            else:
                inliers = color[~merge_masks(missing, outliers)]
                inlier_limits += [inliers.min().item(), inliers.max().item()]
    span, inlier_span = (max(ends, default=0) - min(ends, default=0) for ends in (limits, inlier_limits))
    if span > MIN_DISTANCE * inlier_span:
        remedy = "declare a fill value as nodata, or use error_unit 'absolute'"
        warn(f"outliers widen the range from {inlier_span:.3g} to {span:.3g}, and so the bound; {remedy}")
    return (min(float(span), float(np.finfo(float).max)),)


def _estimate_noise(stream: Stream) -> tuple[float, ...]:
    """Return each channel's noise standard deviation in the middle of `stream`, or 0 if it is unknown."""
    from imgsvd.denoising.estimation import estimate_band_noise, find_excluded_samples

    blocks = stream.split_blocks()
    picture = stream.read_picture(*blocks[(len(blocks) - 1) // 2])
    color, excluded = picture.color, find_excluded_samples(picture)
    mask = np.zeros(color.shape, bool) if excluded is None else excluded.copy()
    for channel in split_evenly(color.shape[3], 1):  # scattered fill values would be measured as noise
        outliers = find_outliers(color[..., channel], None if excluded is None else excluded[..., channel], 0)
        mask[..., channel] |= False if outliers is None else outliers
    deviations = estimate_band_noise(Picture(np.ma.array(color, mask=mask), is_stack=True, has_alpha=False))
    if (is_unknown := ~(deviations > 0)).all():
        raise ImgsvdError(
            "no noise can be estimated, because the image is clean, constant or too small; "
            "use error_unit 'absolute' or 'range'"
        )
    if count := is_unknown.sum():
        warn(f"no noise can be estimated in {count} of {len(deviations)} channels, which stay exact")
    return tuple(float(f"{value:.3g}") for value in np.where(is_unknown, 0, deviations))
