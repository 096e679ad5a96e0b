"""User-defined low-rank methods, applied to each channel and compared with the Eckart–Young bounds."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from imgsvd.image.picture import Picture
from imgsvd.linalg.bounds import PRINTED_ACCURACY, BoundChecks, compute_error_norms
from imgsvd.linalg.factors import SVD
from imgsvd.lowrank.color import YCBCR_TO_RGB
from imgsvd.lowrank.decomposition import Decomposition, iter_channels
from imgsvd.report.text import format_near_one
from imgsvd.utils.arrays import Float64Array, as_real_array
from imgsvd.utils.errors import ImgsvdError

type Method = Callable[[Float64Array, int], ArrayLike | SVD]

SVD_METHOD = "svd"


class MethodResult(NamedTuple):
    """A method's `reconstruction` in the image's dtype, and the errors of each channel's float matrix."""

    reconstruction: Picture
    checks: list[BoundChecks]


def validate_methods(methods: object) -> None:
    """Raise `ImgsvdError` unless `methods` is None or maps names other than "svd" to functions."""
    if methods is not None and not (
        isinstance(methods, Mapping)
        and all(isinstance(name, str) and name != SVD_METHOD and callable(methods[name]) for name in methods)
    ):
        raise ImgsvdError(
            f"methods must map names other than {SVD_METHOD!r} to functions of (matrix, rank), "
            f"got {methods!r}; for example {{'randomized': randomized_svd}}"
        )


def apply_method(
    name: str, method: Method, step: Decomposition, checks: Sequence[BoundChecks]
) -> MethodResult:
    """Call `method` on each channel at its rank in `step`. `checks` are those of `step`, for the bounds."""
    color, method_checks = np.empty(step.source.color.shape), []
    for index, channel in enumerate(iter_channels(step.source, step.color_space)):
        matrix = np.subtract(channel, step.means[index], dtype=np.float64)
        approximation = _call_method(name, method, matrix, step.ranks[index])
        errors = compute_error_norms(matrix, approximation, PRINTED_ACCURACY).tolist()
        pairs = zip(checks[index], errors, strict=True)
        method_checks.append(BoundChecks(*(check._replace(error=error) for check, error in pairs)))
        frame, band = divmod(index, step.source.layout.color_shape[3])
        color[frame, ..., band] = approximation + step.means[index]
    if step.color_space == "ycbcr":
        color @= np.transpose(YCBCR_TO_RGB)
    return MethodResult(step.source.with_color(color), method_checks)


def _call_method(name: str, method: Method, matrix: Float64Array, rank: int) -> Float64Array:
    """Return the validated result of `method` for a copy of `matrix`, which it may modify."""
    try:
        result = method(matrix.copy(), rank)
    except Exception as error:
        error.add_note(f"raised by method {name!r} at rank {rank}")
        raise
    subject = f"the result of method {name!r} at rank {rank}"
    array = as_real_array((result.u * result.s) @ result.vt if isinstance(result, SVD) else result, subject)
    if array.shape != matrix.shape:
        raise ImgsvdError(f"{subject} must have the matrix's shape {matrix.shape}, got {array.shape}")
    if count := np.count_nonzero(~np.isfinite(array)):
        raise ImgsvdError(f"{subject} must be finite, got {count:,} NaN or infinite values")
    return array.astype(np.float64, copy=False)


def format_error_ratio(checks: Sequence[BoundChecks]) -> str:
    """Format the Frobenius error of all channels over its bound. For a bound of zero, that is 1 or ∞."""
    error, bound, tolerance = map(math.hypot, *(check.frobenius for check in checks), strict=True)
    if bound <= tolerance:
        return "1 × bound" if error <= bound + tolerance else "∞ × bound"
    ratio = error / bound
    return (format_bound_ratio(ratio) if round(ratio, 4) == 1 else f"{ratio:#.5g}") + " × bound"


def format_bound_ratio(ratio: float) -> str:
    """Format an error over its bound, as 1.000000 only if they are equal within the measurement accuracy."""
    return format_near_one(ratio, 6, is_one=abs(ratio - 1) <= PRINTED_ACCURACY)
