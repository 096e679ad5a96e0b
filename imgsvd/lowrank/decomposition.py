"""An image as one truncated SVD for each color channel."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from imgsvd.image.layout import MAX_COLOR_CHANNELS
from imgsvd.image.picture import Picture
from imgsvd.image.samples import select_valid_samples
from imgsvd.linalg.factors import SVD, truncate_factors
from imgsvd.linalg.lanczos import SMALL_MATRIX_SAMPLES
from imgsvd.linalg.preprocessing import compute_column_means
from imgsvd.linalg.products import MAX_SERIAL_SAMPLES
from imgsvd.linalg.ranks import RankRule
from imgsvd.linalg.svd import solve_stack
from imgsvd.linalg.tolerance import Solver, check_solver
from imgsvd.lowrank.color import ColorSpace, check_color_space, convert_factors_to_rgb, convert_samples
from imgsvd.lowrank.reconstruction import TileCallback, TileRegion, reconstruct_samples
from imgsvd.lowrank.rules import (
    ChannelRankRule,
    ImageRank,
    build_rank_rule,
    expand_rank_rule,
    needs_full_spectrum,
)
from imgsvd.utils.arrays import Array, BoolArray, Float64Array
from imgsvd.utils.blocks import split_evenly
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.memory import raise_mmap_threshold
from imgsvd.utils.threads import MIN_THREADED_SAMPLES, map_threaded

# Channels are solved in batches, which amortizes the interpreter overhead, until samples · rank reaches this
# limit; above it, threads are faster. More channels than this exceed the cache, unless they are tiny.
MAX_BATCH_WORK, MAX_BATCH_SIZE = 100_000_000, 32
ASSUMED_RANK = 200  # if the rank is not fixed; assuming a high one costs little if it is low


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition:
    """The factors of `source`. Each tuple has an entry for each channel of `color_space`, frame by frame."""

    source: Picture
    factors: tuple[SVD, ...]
    means: tuple[Float64Array, ...]  # column means (W,); zeros unless `centered`
    energy_fractions: tuple[Float64Array, ...]  # the fraction of the channel's energy in each triplet
    centered: bool
    color_space: ColorSpace = "rgb"

    def __repr__(self) -> str:
        ranks = self.ranks
        summary = f"<{len(ranks)} from {min(ranks)} to {max(ranks)}>"
        text = ranks if len(ranks) <= MAX_COLOR_CHANNELS else summary
        suffix = "" if self.color_space == "rgb" else f", color_space={self.color_space!r}"
        return f"Decomposition({self.source!r}, ranks={text}, centered={self.centered}{suffix})"

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(len(svd.s) for svd in self.factors)

    @property
    def energies(self) -> tuple[float, ...]:
        """The retained fraction of each channel's energy."""
        return tuple(min(float(fractions.sum()), 1.0) for fractions in self.energy_fractions)

    def truncate(
        self,
        *,
        rank: ImageRank | None = None,
        energy: float | None = None,
        relative_error: float | None = None,
    ) -> Decomposition:
        """Return the leading triplets that `rank`, `energy` or `relative_error` selects, as in `decompose`.

        Only rank="auto" and a `relative_error` below 0.001 need another SVD.
        """
        return self.apply_rule(build_rank_rule(rank, energy, relative_error))

    def apply_rule(self, rule: RankRule) -> Decomposition:
        """Implement `truncate` for a validated `rule`."""
        shape = self.source.layout.color_shape
        if needs_full_spectrum(rule):
            ranks = decompose_by_rule(self.source, rule, self.centered, "auto", self.color_space).ranks
        else:
            rules = expand_rank_rule(rule, shape)
            selected = map(RankRule.select_rank, rules, self.energy_fractions, strict=True)
            ranks = tuple(min(rank, *shape[1:3]) for rank in selected)
        # A single rank is an upper limit, which a channel of lower rank already satisfies.
        limits = [max(self.ranks)] * len(ranks) if type(rule) is RankRule and rule.rank else self.ranks
        if excesses := [(old, new) for old, new in zip(limits, ranks, strict=True) if new > old]:
            raise ImgsvdError(self._describe_excess(rule, *excesses[0]))
        factors = tuple(map(truncate_factors, self.factors, ranks, strict=True))
        fractions = tuple(values[:count] for values, count in zip(self.energy_fractions, ranks, strict=True))
        return replace(self, factors=factors, energy_fractions=fractions)

    def _describe_excess(self, rule: RankRule, max_rank: int, rank: int) -> str:
        """Return the error message for a `rule` that selects a `rank` above `max_rank`."""
        energy = min(self.energies)
        if rule.energy is not None:
            problem = f"energy must be at most the decomposition's energy {energy:.9g}, got {rule.energy}"
        elif rule.relative_error is not None:
            problem = (
                f"relative_error={rule.relative_error} needs more than the decomposition's rank {max_rank}"
            )
        else:
            problem = f"rank must be at most the decomposition's rank {max_rank}, got {rank}"
        return f"{problem}; decompose again with a higher {'energy' if rule.energy else 'rank'}"

    def approximation(self) -> Float64Array:
        """Return the rank-r image in the shape of the pixels without alpha, neither rounded nor clipped."""
        color = self._reconstruct_color(np.dtype(np.float64))
        return self.source.layout.without_alpha().from_frames(color)

    def to_picture(self) -> Picture:
        """Return the rank-r image, rounded and clipped to the input's dtype, with its alpha and metadata."""
        source, color = self.source, self.source.color
        if color.dtype == np.float64 and _is_constant(color, source.missing_color):
            # A constant image has a peak of 0, so an error in the last digit would make its PSNR meaningless.
            return source.with_color(color.copy())
        return source.with_color(self._reconstruct_samples())

    def compute_clipped_fractions(self) -> tuple[float, ...]:
        """Return the fraction of valid samples that `to_picture` clips, for each of its color channels."""
        if not self._clipped_fractions:
            self._reconstruct_samples()
        return tuple(self._clipped_fractions)

    @cached_property
    def _clipped_fractions(self) -> list[float]:
        """Set by `_reconstruct_samples`, because counting costs far less than another reconstruction."""
        return []

    def _reconstruct_samples(self) -> Array:
        """Return the color samples (F, H, W, C) in the source's dtype, and count those that are clipped."""
        dtype, missing = self.source.dtype, self.source.missing_color
        limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        frame_count, height, width, channel_count = self.source.layout.color_shape
        low, high, tile_counts = float(limits.min), float(limits.max), []

        def count_clipped(tile: Float64Array, region: TileRegion) -> None:
            if tile.min() < low or tile.max() > high:
                values = tile if dtype.kind == "f" else np.rint(tile)
                is_clipped = (values < low) | (values > high)
                is_clipped = is_clipped if missing is None else is_clipped & ~missing[region]
                tile_counts.append((region[0], region[3], np.count_nonzero(is_clipped)))

        color, counts = self._reconstruct_color(dtype, count_clipped), np.zeros((frame_count, channel_count))
        for frame, channel, count in tile_counts:
            counts[frame, channel] += count
        valid_counts = height * width - (0 if missing is None else np.count_nonzero(missing, axis=(1, 2)))
        self._clipped_fractions[:] = (counts / np.maximum(valid_counts, 1)).ravel().tolist()
        return color

    def _reconstruct_color(self, dtype: np.dtype[Any], on_tile: TileCallback | None = None) -> Array:
        factors, means = convert_factors_to_rgb(self.factors, self.means, self.color_space)
        return reconstruct_samples(factors, means, self.source.color.shape[-1], dtype, on_tile)

    def _repr_png_(self) -> bytes:
        return self.to_picture()._repr_png_()


def decompose_picture(
    image: Picture,
    *,
    rank: ImageRank | None = None,
    energy: float | None = None,
    relative_error: float | None = None,
    center: bool = False,
    color_space: ColorSpace = "rgb",
    solver: Solver = "auto",
) -> Decomposition:
    """Compute the truncated SVD of each color channel of each frame of `image`, ignoring missing samples."""
    rule = build_rank_rule(rank, energy, relative_error)
    return decompose_by_rule(image, rule, center, solver, color_space)


def decompose_by_rule(
    image: Picture, rule: RankRule, center: bool, solver: Solver, color_space: ColorSpace
) -> Decomposition:
    """Implement `decompose_picture` for a validated `rule`."""
    check_solver(solver)
    color, missing = image.color, image.missing_color
    frame_count, height, width, channel_count = color.shape
    check_color_space(color_space, channel_count)
    rules = np.array(expand_rank_rule(rule, color.shape)).reshape(frame_count, channel_count)
    raise_mmap_threshold()
    if missing is not None and color_space != "rgb":
        color, missing = _complete_pixels(color, missing, rule, center)
    color = convert_samples(color, color_space)

    def decompose_batch(batch: tuple[slice, slice]) -> list[tuple[SVD, Float64Array, Float64Array]]:
        stack = _stack_channels(color, *batch)
        highest = max(rules[batch].flat, key=lambda channel_rule: channel_rule.rank or 0)
        if missing is not None and (masks := _stack_channels(missing, *batch)).any():
            from imgsvd.linalg.completion import fit_low_rank

            fit = fit_low_rank(stack[0], highest, masks[0], center=center, solver=solver)
            return [(fit.svd, fit.energy_fractions, fit.means)]
        means = np.array(list(map(compute_column_means, stack))) if center else np.zeros((len(stack), width))
        solutions = solve_stack(stack, highest, solver, means if center else None)
        return [(*solution, mean) for solution, mean in zip(solutions, means, strict=True)]

    batch_size = _choose_batch_size(color.shape, rule, solver) if missing is None else 1
    frame_slices = split_evenly(frame_count, max(1, batch_size // channel_count))
    batches = list(itertools.product(frame_slices, split_evenly(channel_count, batch_size)))
    batch_samples = MIN_THREADED_SAMPLES if batch_size > 1 else height * width
    results = map_threaded(decompose_batch, batches, batch_samples, "channels")
    factors, energy_fractions, means = zip(*itertools.chain(*results), strict=True)
    decomposition = Decomposition(image, factors, means, energy_fractions, bool(center), color_space)
    # A batch shares its highest rank.
    return decomposition.apply_rule(rule) if isinstance(rule, ChannelRankRule) else decomposition


def _complete_pixels(
    color: Array, missing: BoolArray, rule: RankRule, center: bool
) -> tuple[Array, BoolArray]:
    """Return finite `color` samples (F, H, W, C), and a mask of the pixels that have no valid sample.

    A color transform needs all channels of a pixel, so those of a partly valid pixel are predicted by a fit.
    """
    from imgsvd.linalg.completion import fit_low_rank

    is_empty = np.broadcast_to(missing.all(axis=-1, keepdims=True), missing.shape)
    completed = np.where(missing, np.float64(0), color)
    for plane, mask, empty in zip(*map(_iter_planes, (completed, missing, is_empty)), strict=True):
        if (mask != empty).any():
            plane[...] = fit_low_rank(plane, rule, mask, center=center, predict=True).completed
    return completed, is_empty


def _choose_batch_size(shape: tuple[int, ...], rule: RankRule, solver: Solver) -> int:
    """Return the number of channels to solve together, for samples of `shape` (F, H, W, C)."""
    frame_count, height, width, channel_count = shape
    if height * width > SMALL_MATRIX_SAMPLES:  # the interpreter overhead is then negligible
        return 1
    side = min(height, width)
    rank = side if solver == "exact" or rule.needs_small_values else min(rule.rank or ASSUMED_RANK, side)
    half_count = max(math.ceil(frame_count * channel_count / 2), MAX_COLOR_CHANNELS)  # for a second thread
    max_size = max(MAX_BATCH_SIZE, MAX_SERIAL_SAMPLES // (height * width))
    return min(max(MAX_BATCH_WORK // (height * width * int(rank)), 1), max_size, half_count)


def _stack_channels(samples: Array, frames: slice, channels: slice) -> Array:
    """Return the `frames` and `channels` of `samples` (F, H, W, C) as a stack of matrices (f, H, W)."""
    return samples[frames, :, :, channels].transpose(0, 3, 1, 2).reshape(-1, *samples.shape[1:3])


def iter_channels(picture: Picture, color_space: ColorSpace = "rgb") -> Iterator[Array]:
    """Yield each color channel of `picture` in `color_space` as an (H, W) array, frame by frame."""
    return _iter_planes(convert_samples(picture.color, color_space))


def _iter_planes(samples: Array) -> Iterator[Array]:
    for frame in samples:
        yield from np.moveaxis(frame, -1, 0)


def _is_constant(color: Array, missing: BoolArray | None) -> bool:
    valid = select_valid_samples(color, missing)
    return not valid.size or bool(valid.min() == valid.max())
