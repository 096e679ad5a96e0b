"""Rank selection by a fixed rank, a fraction of the energy, a relative error or the noise level.

The rule "auto" is that of Gavish and Donoho (2014), "The optimal hard threshold for singular values is 4/√3",
IEEE Transactions on Information Theory 60(8), for white noise of unknown level.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from imgsvd.linalg.tolerance import EPSILON, estimate_rounding_error
from imgsvd.utils.arrays import Float64Array, IntArray
from imgsvd.utils.errors import ImgsvdError

type Rank = int | Literal["auto"]

# A fraction that misses the requested energy only by roundoff reaches it: 9/14 of diag(3, 2, 1) is rank 1.
ENERGY_TOLERANCE = 1e-14
# Down to this relative error, 1 − Σ fractions gives the discarded energy to nine digits.
MIN_SUBTRACTED_ERROR = 1e-3
# Equation 5 of the paper: the threshold over the median singular value, as a cubic in the aspect ratio.
THRESHOLD_COEFFICIENTS = (0.56, -0.95, 1.82, 1.43)


@dataclass(frozen=True)
class RankRule:
    """Selects the triplets to retain, by exactly one criterion.

    These are: at most `rank`; the fewest that contain the fraction `energy` of Σσ²; the fewest with
    ‖A − Aᵣ‖_F ≤ `relative_error`·‖A‖_F; and those above the noise, but at least one. The last is constructed
    with rank="auto", which sets `is_auto` and leaves the attribute `rank` None.
    """

    rank: int | None
    energy: float | None
    relative_error: float | None
    is_auto: bool

    def __init__(
        self, *, rank: Rank | None = None, energy: float | None = None, relative_error: float | None = None
    ) -> None:
        arguments = {"rank": rank, "energy": energy, "relative_error": relative_error}
        if len(names := [name for name, value in arguments.items() if value is not None]) != 1:
            actual = " and ".join(names) or "none"
            raise ImgsvdError(
                f"specify exactly one of rank, energy and relative_error, got {actual}; for example rank=20"
            )
        is_auto = isinstance(rank, str) and rank == "auto"
        if energy is not None:
            _check_fraction("energy", energy, "(0, 1]", excluded=0, example=0.95)
        elif relative_error is not None:
            _check_fraction("relative_error", relative_error, "[0, 1)", excluded=1, example=0.05)
        elif not is_auto:
            check_rank(rank)
        vars(self).update(arguments, rank=None if is_auto else rank, is_auto=is_auto)

    @property
    def min_energy(self) -> float | None:
        """The fraction of Σσ² that `energy` or `relative_error` requires."""
        return self.energy if self.relative_error is None else 1 - float(self.relative_error) ** 2

    @property
    def needs_small_values(self) -> bool:
        """Whether `relative_error` depends on singular values that are lost in the roundoff of Σσ²."""
        return self.relative_error is not None and self.relative_error < MIN_SUBTRACTED_ERROR

    def clamp_rank(self, max_rank: int) -> RankRule:
        """Return the rule with its rank lowered to at most `max_rank`."""
        return RankRule(rank=max_rank) if self.rank and self.rank > max_rank else self

    def select_rank(self, fractions: Float64Array, tail_fraction: float | None = None) -> int:
        """Return the rank for leading triplets that have the energy `fractions` (k,).

        It exceeds k if these triplets are not enough. `tail_fraction` is the energy fraction of all other
        triplets. Its default, 1 − Σ `fractions`, is too imprecise if `needs_small_values`.
        """
        return int(self.rank or self.select_ranks(fractions[np.newaxis], tail_fraction)[0])

    def select_ranks(self, fractions: Float64Array, tail_fraction: float | None = None) -> IntArray:
        """Apply `select_rank` to each row of `fractions` (f, k)."""
        if self.rank is not None:
            return np.full(len(fractions), int(self.rank))
        if self.is_auto:
            raise ImgsvdError("rank='auto' needs all singular values of the matrix; give an integer rank")
        discarded = np.roll(fractions[:, ::-1], 1, axis=1)
        discarded[:, 0] = 1 - fractions.sum(axis=1) if tail_fraction is None else tail_fraction
        discarded = discarded.cumsum(axis=1)  # at rank k, …, 2, 1
        if self.relative_error is not None:
            limit = max(float(self.relative_error) + EPSILON, ENERGY_TOLERANCE) ** 2
        else:
            limit = 1 - float(self.energy or 0) + ENERGY_TOLERANCE
        ranks: IntArray = 1 + np.count_nonzero(discarded > limit, axis=1)
        if self.energy == 1:  # discard only the values that are zero up to roundoff
            ranks = np.maximum(ranks, np.count_nonzero(fractions > ENERGY_TOLERANCE**2, axis=1))
        return ranks

    def select_from_spectrum(self, squares: Float64Array, shape: tuple[int, ...], dtype: DTypeLike) -> int:
        """Return the rank for a matrix of `shape` and `dtype` from all its σ², descending, in any unit."""
        if self.rank or not squares.any():
            return min(self.rank or 1, len(squares))
        fractions = squares / squares.sum()
        if not self.is_auto:
            return min(self.select_rank(fractions, tail_fraction=0), len(squares))
        values = np.sqrt(fractions)
        # Roundoff is not white noise, so it has its own threshold. That of float16 would exceed real values.
        storage_error = np.finfo(np.float32).eps / 2 if dtype in (np.float16, np.float32) else 0
        threshold = storage_error + estimate_rounding_error(shape, values[0])
        if 2 * np.count_nonzero(values > threshold) > len(values):  # otherwise there is no noise
            threshold = np.polyval(THRESHOLD_COEFFICIENTS, min(shape) / max(shape)) * np.median(values)
        return max(int(np.count_nonzero(values > threshold)), 1)


def check_rank(rank: object) -> None:
    """Raise `ImgsvdError` unless `rank` is a positive integer."""
    if isinstance(rank, bool) or not isinstance(rank, Integral) or int(rank) < 1:
        raise ImgsvdError(f"rank must be an integer of at least 1, got {rank}; for example 20")


def _check_fraction(name: str, fraction: object, interval: str, *, excluded: int, example: float) -> None:
    """Raise `ImgsvdError` unless `fraction` is in `interval`, which is [0, 1] without the end `excluded`."""
    value = float(fraction) if isinstance(fraction, Real) else math.nan
    if not 0 <= value <= 1 or value == excluded:
        remedy = f"for {value:g}% write {value / 100:g}" if 1 <= value <= 100 else f"for example {example}"
        raise ImgsvdError(f"{name} must be in {interval}, got {fraction}; {remedy}")
