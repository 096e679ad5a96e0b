"""One decomposition of an image, truncated at each rank or energy of a report."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np

from imgsvd.image.picture import Picture
from imgsvd.linalg.bounds import BoundChecks, LeadingSpectrum, check_ranks, compute_singular_values
from imgsvd.linalg.factors import truncate_factors
from imgsvd.linalg.preprocessing import compute_column_means
from imgsvd.linalg.ranks import RankRule
from imgsvd.linalg.tolerance import Solver
from imgsvd.lowrank.color import ColorSpace
from imgsvd.lowrank.decomposition import Decomposition, decompose_by_rule, iter_channels
from imgsvd.lowrank.rules import (
    ChannelRankRule,
    ImageRank,
    build_rank_rule,
    list_fixed_ranks,
    needs_full_spectrum,
)
from imgsvd.utils.arrays import Array, Float64Array
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.threads import map_threaded

# In order of preference: the 1-2-5 series, then intermediate ranks for small images.
PREFERRED_RANKS = (200, 100, 50, 20, 10, 5, 2, 1, 3, 30, 7, 15, 4, 6)
DEFAULT_STEP_COUNT = 7  # with the original, two rows of four panels
# Up to this shorter side a plot shows individual singular values, so even the smallest are resolved.
MAX_RESOLVED_SIDE = 300


class RankSweep:
    """A `decomposition` at the highest rank that `rules` select, and in `steps` its truncation by each.

    Each of `ranks` is an integer, "auto", or a rank for each channel. If `picture` is a `Decomposition`,
    it is only truncated: `center` and `color_space` are ignored, and the default ranks end at its rank.
    """

    def __init__(
        self,
        picture: Picture | Decomposition,
        *,
        ranks: Iterable[ImageRank] | None = None,
        energies: Iterable[float] | None = None,
        relative_errors: Iterable[float] | None = None,
        center: bool = False,
        color_space: ColorSpace = "rgb",
        solver: Solver = "auto",
    ) -> None:
        if ranks is None and energies is None and relative_errors is None:
            ranks = choose_default_ranks(picture)
        self.solver = solver
        self.rules = rules = build_rank_rules(ranks, energies, relative_errors)
        if isinstance(picture, Picture):
            decompose = partial(decompose_by_rule, center=center, solver=solver, color_space=color_space)
            solved = {rule: decompose(picture, rule) for rule in rules if needs_full_spectrum(rule)}
            fixed = {rule: ChannelRankRule(result.ranks) for rule, result in solved.items()}
            rules = [fixed.get(rule, rule) for rule in rules]
            highest = _find_highest_rule(rules, picture.layout.color_shape)
            reusable = next((solved[rule] for rule in solved if fixed[rule] == highest), None)
            picture = reusable or decompose(picture, highest)
        self.picture, self.decomposition = picture.source, picture
        self.steps = [picture.apply_rule(rule) for rule in rules]

    def map_steps[T](self, function: Callable[[int], T]) -> list[T]:
        """Apply `function` to each step index in threads, starting with the last steps, which are slowest."""
        return map_threaded(function, range(len(self.steps))[::-1], self.picture.color.size, "ranks")[::-1]

    @property
    def channel_ranks(self) -> list[tuple[int, ...]]:
        """For each channel, its rank at each step."""
        return list(zip(*(step.ranks for step in self.steps), strict=True))

    @property
    def leading_spectra(self) -> list[LeadingSpectrum]:
        """For each channel, the spectrum that the bounds need up to its highest rank below full rank."""
        return [spectrum for spectrum, _ in self.channel_checks]

    @cached_property
    def channel_checks(self) -> list[tuple[LeadingSpectrum, list[BoundChecks]]]:
        """For each channel, the result of `check_ranks` at all steps."""
        self.picture.check_complete()
        matrices = list(iter_channels(self.picture, self.decomposition.color_space))
        ranks = self.channel_ranks

        def check_channel(index: int) -> tuple[LeadingSpectrum, list[BoundChecks]]:
            means = self.decomposition.means[index] if self.decomposition.centered else None
            svd = truncate_factors(self.decomposition.factors[index], max(ranks[index]))
            return check_ranks(matrices[index], means, svd, ranks[index], self.solver)

        return map_threaded(check_channel, range(len(matrices)), matrices[0].size, "bounds")


def _find_highest_rule(rules: list[RankRule], shape: tuple[int, ...]) -> RankRule:
    """Return a rule that selects at least the ranks of all `rules`, for color samples of `shape`."""
    if not (fixed_rules := [rule for rule in rules if rule.rank]):
        return max(rules, key=lambda rule: rule.min_energy or 0)
    return ChannelRankRule(np.max([list_fixed_ranks(rule, shape) for rule in fixed_rules], axis=0).tolist())


def build_rank_rules(
    ranks: Iterable[ImageRank] | None,
    energies: Iterable[float] | None,
    relative_errors: Iterable[float] | None = None,
) -> list[RankRule]:
    """Return a validated rule for each distinct value of the one argument that is given, in their order."""
    arguments = {"ranks": ranks, "energies": energies, "relative_errors": relative_errors}
    if len(specified := {name: values for name, values in arguments.items() if values is not None}) > 1:
        (first, values), (second, others), *_ = specified.items()
        raise ImgsvdError(f"specify {first} or {second}, got both: {first}={values!r}, {second}={others!r}")
    if ranks is not None:
        rules = [build_rank_rule(rank) for rank in as_nonempty_list(ranks, "ranks", "[5, 20, 50]")]
    elif relative_errors is not None:
        errors = as_nonempty_list(relative_errors, "relative_errors", "[0.1, 0.05]")
        rules = [RankRule(relative_error=value) for value in errors]
    else:
        rules = [RankRule(energy=value) for value in as_nonempty_list(energies, "energies", "[0.99, 0.999]")]
    return list(dict.fromkeys(rules))


def as_nonempty_list[T](values: Iterable[T] | None, name: str, example: str) -> list[T]:
    """Return `values` as a list. If it is empty, raise an error with its `name` and an `example`."""
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not items:
        raise ImgsvdError(
            f"{name} must be a list of at least one number, got {values!r}; for example {example}"
        )
    return items


def choose_default_ranks(picture: Picture | Decomposition) -> list[int]:
    """Return up to seven preferred ranks of at most a third of the shorter side of `picture`.

    At higher ranks a photograph hardly changes, and its factors have as many values as it has pixels. The
    ranks of a `Decomposition` end at its rank instead.
    """
    if isinstance(picture, Decomposition):
        max_rank = max(picture.ranks)
        lower_ranks = [rank for rank in PREFERRED_RANKS if rank < max_rank]
        return [*sorted(lower_ranks[: DEFAULT_STEP_COUNT - 1]), max_rank]
    side = min(picture.frames.shape[1:3])
    max_rank = max(side // 3, min(side, DEFAULT_STEP_COUNT))
    return sorted([rank for rank in PREFERRED_RANKS if rank <= max_rank][:DEFAULT_STEP_COUNT])


def list_channel_labels(picture: Picture, color_space: ColorSpace = "rgb") -> list[tuple[int | None, str]]:
    """Return the frame index (None unless `picture` is a stack) and channel name for each factorization."""
    frame_count, names = picture.layout.frames_shape[0], list_channel_names(picture, color_space)
    return [(frame if picture.is_stack else None, name) for frame in range(frame_count) for name in names]


def list_channel_names(picture: Picture, color_space: ColorSpace = "rgb") -> list[str]:
    """Return the names of the color channels: those of `picture`, or gray, or R, G and B, or indices."""
    if color_space == "ycbcr":
        return ["Y", "Cb", "Cr"]
    count = picture.layout.color_shape[-1]
    if picture.channel_names is not None and len(picture.channel_names) >= count:
        return list(picture.channel_names[:count])
    if count == 3 and picture.axes.endswith("C") and not picture.is_measurement:
        return ["R", "G", "B"]
    return ["gray"] if count == 1 else [str(index) for index in range(count)]


def compute_energy_weights(decomposition: Decomposition) -> Float64Array:
    """Return each channel's fraction of the image's Σσ². A channel's Σσ² is σ₁² over its energy fraction."""
    norms = np.array([svd.s[0] for svd in decomposition.factors])
    if not norms.any():
        return np.full(len(norms), 1 / len(norms))
    energies = (norms / norms.max()) ** 2 / [fractions[0] for fractions in decomposition.energy_fractions]
    return np.asarray(energies / energies.sum())


def compute_total_energy_fraction(decomposition: Decomposition) -> float:
    """Return the retained fraction of Σσ², treating the channels as blocks of one matrix."""
    return 1 - float(compute_energy_weights(decomposition) @ (1 - np.array(decomposition.energies)))


def count_stored_values(decomposition: Decomposition) -> list[int]:
    """Return r(m + n + 1) for each channel, plus the n column means if `decomposition` is centered."""
    height, width = decomposition.source.frames.shape[1:3]
    return [rank * (height + width + 1) + width * decomposition.centered for rank in decomposition.ranks]


def compute_channel_spectra(picture: Picture, center: bool, color_space: ColorSpace = "rgb") -> Float64Array:
    """Return all singular values of `picture`, with one row for each channel."""
    picture.check_complete()
    matrices = list(iter_channels(picture, color_space))
    ranks = choose_default_ranks(picture) if min(matrices[0].shape) > MAX_RESOLVED_SIDE else None

    def compute_spectrum(matrix: Array) -> Float64Array:
        return compute_singular_values(matrix, compute_column_means(matrix) if center else None, ranks)

    return np.array(map_threaded(compute_spectrum, matrices, matrices[0].size, "spectra"))


def collect_bound_checks(sweep: RankSweep) -> list[tuple[BoundChecks, ...]]:
    """Return the measured errors and bounds of each channel, for each step of `sweep`."""
    return list(zip(*(checks for _, checks in sweep.channel_checks), strict=True))
