"""The partition of a plane into patches: a choice for each square of 4 × 4 cells, or for its quarters."""

from collections.abc import Iterable
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from imgsvd.codec.constants import CELL_SIDE, QUARTER_SHAPES, SPLIT_CHOICE, SQUARE_SHAPES, SQUARE_SIDE
from imgsvd.codec.dct.bases import VERTICAL, build_cosine_bases
from imgsvd.codec.dct.contexts import compute_box_sums
from imgsvd.codec.dct.lapping import PatchTiling, build_border_filter
from imgsvd.utils.arrays import Array, FloatArray, IntArray, UInt8Array

# A coefficient of x steps costs about RATE_SCALE · log₂(1 + (x / RATE_KNEE)²) bits, including its error.
RATE_SCALE, RATE_KNEE = 1.1, 0.3
EVALUATED_FREQUENCIES = {CELL_SIDE: 7, CELL_SIDE // 2: 3}  # per cell and axis; the highest seldom matter
CHOICE_BITS = 4.0  # for any choice but the largest patch


class PartitionChoices(NamedTuple):
    squares: IntArray
    quarters: IntArray  # 0 where the square is not split

    @classmethod
    def concatenate_strips(cls, strips: Iterable[PartitionChoices]) -> PartitionChoices:
        squares, quarters = zip(*strips, strict=True)
        return cls(np.vstack(squares), np.vstack(quarters))

    def is_valid(self, grid: tuple[int, int]) -> bool:
        """Return whether every choice is defined and no patch crosses the edge of `grid`."""
        if not np.isin(self.squares, [*SQUARE_SHAPES, SPLIT_CHOICE]).all():
            return False
        if not np.isin(self.quarters, [*QUARTER_SHAPES]).all():
            return False
        tiling = self.to_tiling(grid)
        bottom, right = tiling.heights[-1].astype(int), tiling.widths[:, -1].astype(int)
        return not (grid[0] % bottom).any() and not (grid[1] % right).any()

    def to_tiling(self, grid: tuple[int, ...]) -> PatchTiling:
        square_shapes = upsample_nearest(_lookup_shapes(self.squares, SQUARE_SHAPES), 2)
        is_split = upsample_nearest(self.squares == SPLIT_CHOICE, 2)
        shapes = np.where(is_split, _lookup_shapes(self.quarters, QUARTER_SHAPES), square_shapes)
        heights, widths = upsample_nearest(shapes, 2)[:, : grid[0], : grid[1]]
        return PatchTiling(CELL_SIDE, heights, widths)


def upsample_nearest(values: Array, factor: int) -> Array:
    return values.repeat(factor, axis=-1).repeat(factor, axis=-2)


def _lookup_shapes(choices: IntArray, shapes: dict[int, tuple[int, int]]) -> UInt8Array:
    table = np.array([shapes.get(choice, (1, 1)) for choice in range(-2, SPLIT_CHOICE + 1)], np.uint8)
    return table.T[:, choices + 2]


def choose_partition(plane: FloatArray, *, is_downsampled: bool) -> PartitionChoices:
    """Return the cheapest partition of `plane` (H, W), in steps, judged at half size if `is_downsampled`."""
    if is_downsampled:
        plane = sum_blocks(plane, 2, 2) / 2
    bits = _estimate_bits_by_shape(plane, CELL_SIDE // 2 if is_downsampled else CELL_SIDE)
    quarters, quarter_bits = _choose_cheapest_shapes(2, QUARTER_SHAPES, bits, {})
    split_costs = {SPLIT_CHOICE: sum_blocks(quarter_bits, 2, 2)}
    squares, _ = _choose_cheapest_shapes(SQUARE_SIDE, SQUARE_SHAPES, bits, split_costs)
    return PartitionChoices(squares, quarters * upsample_nearest(squares == SPLIT_CHOICE, 2))


def _choose_cheapest_shapes(
    side: int,
    shapes: dict[int, tuple[int, int]],
    bits: dict[tuple[int, int], FloatArray],
    extra_costs: dict[int, FloatArray],
) -> tuple[IntArray, FloatArray]:
    """Return the cheapest choice for each square of `side` cells, and its cost in bits."""
    options = {c: sum_blocks(bits[a, b], side // a, side // b) for c, (a, b) in shapes.items()}
    options |= extra_costs
    costs = np.array([cost + CHOICE_BITS * bool(choice) for choice, cost in options.items()])
    return np.array(list(options), np.int8)[costs.argmin(axis=0)], costs.min(axis=0)


def sum_blocks(values: FloatArray, height: int, width: int) -> FloatArray:
    """Return the sums of `values` over blocks of `height` × `width` in the last two axes."""
    rows = reduce(np.add, (values[..., i::height, :] for i in range(height)))
    return reduce(np.add, (rows[..., j::width] for j in range(width)))


def apply_box_blur(values: FloatArray) -> FloatArray:
    """Return the 3 × 3 means of `values` (F, H, W), with the edges repeated."""
    padded = np.pad(values / 9, [(0, 0), (1, 1), (1, 1)], "edge")
    return compute_box_sums(padded, padded.shape[-1])[:, 1:-1, 1:-1]


def _estimate_bits_by_shape(plane: FloatArray, cell_size: int) -> dict[tuple[int, int], FloatArray]:
    """Return, for each patch shape, the cost of every patch when `plane` is tiled by that shape alone.

    The grids extend to whole squares. A patch outside the plane costs 0, and one across its edge infinity.
    """
    h, w = (n // cell_size for n in plane.shape)
    bits = {}
    for b in 1, 2, 4:
        rows = _compute_lapped_coefficients(plane.T, b, cell_size, 1 / RATE_KNEE).T
        for a in 1, 2, 4:
            bits[a, b] = np.zeros(((h + -h % SQUARE_SIDE) // a, (w + -w % SQUARE_SIDE) // b))
            bits[a, b][: -(-h // a), : -(-w // b)] = np.inf
            bits[a, b][: h // a, : w // b] = _estimate_patch_bits(
                _compute_lapped_coefficients(rows, a, cell_size, 1), a, b, EVALUATED_FREQUENCIES[cell_size]
            )
    return bits


def _estimate_patch_bits(coefficients: FloatArray, a: int, b: int, frequency_count: int) -> FloatArray:
    """Return the cost of each patch of `a` × `b` cells, overwriting `coefficients`.

    `coefficients` has `frequency_count` values per cell along each axis.
    """
    row_count = len(coefficients) // (a * frequency_count)
    column_count = coefficients.shape[1] // (b * frequency_count)
    np.square(coefficients, out=coefficients)
    coefficients += 1
    np.log(coefficients, out=coefficients)  # twice as fast as `log2` without AVX-512
    cost = coefficients.reshape(row_count, a * frequency_count, coefficients.shape[1])
    lowest = np.arange(a * frequency_count) < a
    halves = np.array([lowest, ~lowest], cost.dtype) @ cost
    low, high = halves.reshape(row_count, 2, column_count, b * frequency_count).swapaxes(0, 1)
    low[..., :b] = 0  # the means are coded elsewhere
    return np.asarray((low + high) @ np.full(b * frequency_count, RATE_SCALE / np.log(2), cost.dtype))


def _compute_lapped_coefficients(
    plane: FloatArray, cell_count: int, cell_size: int, scale: float
) -> FloatArray:
    """Return the coefficients of each whole run of `cell_count` cell rows of `plane`, all borders lapped."""
    n, half = cell_count * cell_size, cell_size // 2
    run_count, width = len(plane) // n, plane.shape[1]
    basis = _build_lapped_basis(n, cell_size)[: cell_count * EVALUATED_FREQUENCIES[cell_size]]
    matrix = (basis * scale).astype(plane.dtype)
    coefficients = np.empty((run_count, len(matrix), width), plane.dtype)
    if run_count > 2:
        windows = sliding_window_view(plane[n - half :], n + cell_size, axis=0)[::n][: run_count - 2]
        np.matmul(matrix, windows.swapaxes(1, 2), out=coefficients[1:-1])
    for run in {0, run_count - 1} if run_count else ():
        rows = np.arange(run * n - half, (run + 1) * n + half).clip(0, len(plane) - 1)
        coefficients[run] = matrix @ plane[rows]
    return coefficients.reshape(run_count * len(matrix), width)


@cache
def _build_lapped_basis(n: int, cell_size: int) -> FloatArray:
    """Return the matrix from `n` samples, plus half a cell on each side, to `n` coefficients."""
    half, prefilter = cell_size // 2, build_border_filter(cell_size, inverse=False)
    lapping = np.eye(n, n + cell_size, half)
    lapping[:half, :cell_size], lapping[-half:, -cell_size:] = prefilter[half:], prefilter[:half]
    return np.asarray(build_cosine_bases(cell_size)[VERTICAL, n].analysis @ lapping)
