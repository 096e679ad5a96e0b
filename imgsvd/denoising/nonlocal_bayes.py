"""Non-local Bayes: block matching groups similar patches, and each group gets its own Wiener filter.

The patches of a group lie near a low-rank subspace. With C their covariance in a pilot estimate, the centered
noisy patches are multiplied by I − (C + I)⁻¹, which preserves the strong principal components and shrinks the
weak ones. A pass at half resolution denoises smooth regions, and one at full resolution denoises detail.

Lebrun, Buades and Morel (2013), "A nonlocal Bayesian image denoising algorithm", SIAM J. Imaging Sci. 6(3).
"""

import math
from functools import partial

import numpy as np
from scipy.fft import dctn, idctn
from scipy.sparse import csc_array

from imgsvd.denoising.multiscale_dct import compute_wiener_gains, shrink_patches
from imgsvd.denoising.patches import accumulate_weights, analyze_planes, synthesize_planes
from imgsvd.utils.arrays import BoolArray, FloatArray, IntArray
from imgsvd.utils.blocks import CACHE_SAMPLES, iter_row_blocks
from imgsvd.utils.threads import map_threaded

# The side of a patch, and the numbers of its DCT coefficients that are filtered in the first three planes.
# The second and third planes have little fine detail, and gain nothing from the pass at half resolution.
SIDE, COEFFICIENT_COUNTS = 6, (36, 4, 4)
REFINED_PLANE_COUNT = len(COEFFICIENT_COUNTS)

# The number of patches in a group in each pass: the best tradeoff of quality and time on photographs.
COARSE_GROUP_SIZE, FINE_GROUP_SIZE = 56, 40

# At full resolution, a patch whose pilot estimate has this AC energy receives half of its correction, and a
# patch with less energy is not used as a reference.
MIN_DETAIL = 1.5

# Patches are matched by this many of their lowest DCT coefficients; more gained nothing.
FEATURE_COUNT = 12

# Every sixth patch along each axis is a reference; every fifth gains 0.02 dB and takes 25% more time.
REFERENCE_STEP = 6

# The side of the search window, in patches. The references near its center use one matrix product together.
WINDOW_SIDE = 40
REFERENCES_PER_WINDOW = 3 * WINDOW_SIDE // 4 // REFERENCE_STEP
INDEX_MASK = 2 ** (WINDOW_SIDE**2).bit_length() - 1

# The pilot estimate lacks faint texture, so this fraction of the first plane's residual is added to it before
# the covariances are computed (iterative regularization). This gains 0.05 dB.
RESIDUAL_FEEDBACK = 0.2

# The passes undershoot, so their correction is overrelaxed. They leave noise of about `RESIDUAL_SIGMA`, which
# a final Wiener filter removes. The two steps gain 0.1 dB.
OVERRELAXATION, RESIDUAL_SIGMA = 1.2, 0.3


def refine_estimate(planes: FloatArray, pilot: FloatArray) -> FloatArray:
    """Improve the estimate `pilot` of the first float32 `planes` (C, H, W), which have unit noise."""
    estimate = pilot.copy()
    if min(planes.shape[1:]) // 2 >= SIDE + math.sqrt(COARSE_GROUP_SIZE):
        shape = planes.shape[1:]
        coarse = _resample_planes(np.stack([planes[0], pilot[0]]), (shape[0] // 2, shape[1] // 2))
        estimate[:1] += _resample_planes(
            _compute_correction(coarse[:1], coarse[1:], COARSE_GROUP_SIZE, 0), shape
        )
    if min(planes.shape[1:]) >= SIDE + math.sqrt(FINE_GROUP_SIZE):
        used = slice(REFINED_PLANE_COUNT)
        estimate[used] += _compute_correction(planes[used], estimate[used], FINE_GROUP_SIZE, MIN_DETAIL)
    for index in range(min(len(planes), REFINED_PLANE_COUNT)):
        relaxed = (pilot[index] + OVERRELAXATION * (estimate[index] - pilot[index])) / RESIDUAL_SIGMA
        estimate[index] = RESIDUAL_SIGMA * shrink_patches(relaxed, compute_wiener_gains)
    return estimate


def list_reference_blocks(length: int) -> list[tuple[IntArray, slice]]:
    """Return the (reference indices, search window) pairs along an axis of `length` patches."""
    indices = np.unique(np.r_[0:length:REFERENCE_STEP, length - 1])
    blocks = np.array_split(indices, -(-len(indices) // REFERENCES_PER_WINDOW))
    starts = (
        max(min((block[0] + block[-1] - WINDOW_SIDE) // 2, length - WINDOW_SIDE), 0) for block in blocks
    )
    return [(block, slice(start, start + WINDOW_SIDE)) for block, start in zip(blocks, starts, strict=True)]


def match_patches(
    features: FloatArray, is_eligible: BoolArray, group_size: int, row_block: tuple[IntArray, slice]
) -> IntArray:
    """Return the flat indices (n, group_size) of the patches in `features` (h, w, d) nearest each reference.

    The references are those in `row_block`, from `list_reference_blocks`, where `is_eligible` (h, w) is true.
    """
    rows, row_window = row_block
    features = features[row_window]
    height, width, feature_count = features.shape
    candidates = np.empty((width, height, feature_count + 1), np.float32)  # x first: windows are contiguous
    candidates[..., :-1] = features.swapaxes(0, 1)
    candidates[..., -1] = np.einsum("yxd,yxd->xy", features, features)
    groups = [np.empty((0, group_size), np.intp)]
    for columns, column_window in list_reference_blocks(width):
        indices = np.ix_(columns, rows - row_window.start)
        references = candidates[indices][is_eligible[row_window].T[indices]]
        nearest = _find_nearest(
            references, candidates[column_window].reshape(-1, feature_count + 1), group_size
        )
        x, y = np.divmod(nearest, height)
        groups.append((y + row_window.start) * width + x + column_window.start)
    return np.concatenate(groups)


def _find_nearest(references: FloatArray, candidates: FloatArray, count: int) -> IntArray:
    """Return the indices (n, count) of the `candidates` nearest to `references`; a row ends in its norm².

    Positive floats have the order of their bit patterns, so the low bits of a distance can store the index.
    A partition of integers, which NumPy vectorizes, then replaces the slower `argpartition`.
    """
    factors = -2 * references
    factors[:, -1] = 1
    distances = factors @ candidates.T
    distances += references[:, -1:]
    keys = distances.view(np.int32)
    keys &= ~INDEX_MASK
    keys |= np.arange(len(candidates), dtype=np.int32)
    keys.partition(count - 1)
    return np.asarray(keys[:, :count] & INDEX_MASK)


def _resample_planes(planes: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    """Resize `planes` (C, H, W) by cropping or padding their DCT, which preserves white unit noise."""
    return np.asarray(idctn(dctn(planes, axes=(1, 2), norm="ortho"), s=shape, axes=(1, 2), norm="ortho"))


def _compute_correction(
    planes: FloatArray, pilot: FloatArray, group_size: int, min_detail: float
) -> FloatArray:
    """Return what one pass adds to `pilot` (C, H, W). It is 0 in the coefficients that are not filtered."""
    coefficient_counts = COEFFICIENT_COUNTS[: len(planes)]
    analyze = partial(analyze_planes, side=SIDE, coefficient_counts=coefficient_counts)
    estimates, residuals = map_threaded(analyze, [pilot, planes - pilot], pilot.size * SIDE)
    height, width, dimension = estimates.shape
    features = estimates[..., :FEATURE_COUNT]
    detail = np.einsum("yxd,yxd->yx", features[..., 1:], features[..., 1:])

    match_block = partial(match_patches, features, detail >= min_detail, group_size)
    groups = np.concatenate(map_threaded(match_block, list_reference_blocks(height), estimates.size))
    corrections = np.empty((*groups.shape, dimension), np.float32)
    feedback = np.float32(RESIDUAL_FEEDBACK) * (np.arange(dimension) < coefficient_counts[0])
    averaging = np.full((1, group_size), 1 / group_size, np.float32)

    def filter_groups(block: slice) -> None:
        guide, residual = (
            x.reshape(-1, dimension).take(groups[block], axis=0) for x in (estimates, residuals)
        )
        noisy = guide + residual
        noisy -= averaging @ noisy
        guide += feedback * residual
        guide -= averaging @ guide
        factors = _compute_inverse_cholesky(_compute_noisy_covariances(guide))
        np.subtract(residual, noisy @ factors.mT @ factors, out=corrections[block])

    map_threaded(filter_groups, list(iter_row_blocks(corrections.shape, 2 * CACHE_SAMPLES)))
    indices = groups.ravel()
    counts = np.bincount(indices, minlength=height * width).astype(np.float32).reshape(height, width)
    weights = (
        (detail / (detail + min_detail)).take(indices) if min_detail else np.ones(len(indices), np.float32)
    )
    scatter = csc_array((weights, indices, np.arange(len(indices) + 1)), (height * width, len(indices)))
    sums = (scatter @ corrections.reshape(-1, dimension)).reshape(estimates.shape)
    return synthesize_planes(sums, SIDE, coefficient_counts) / np.maximum(accumulate_weights(counts, SIDE), 1)


def _compute_noisy_covariances(centered: FloatArray) -> FloatArray:
    """Return C + I for the groups `centered` (n, group_size, d), with diagonal loading for float32."""
    covariances: FloatArray = centered.mT @ centered
    covariances /= centered.shape[1]
    diagonals = np.einsum("gii->gi", covariances)
    diagonals += 1 + len(diagonals.T) * np.finfo(np.float32).eps * diagonals.sum(axis=1, keepdims=True)
    return covariances


def _compute_inverse_cholesky(matrices: FloatArray) -> FloatArray:
    """Return L⁻¹ for `matrices` LLᵀ (n, d, d) by block recursion, twice as fast as n LAPACK calls."""
    half = matrices.shape[1] // 2
    if half < 8:
        return _invert_factor_by_elimination(matrices)
    first = _compute_inverse_cholesky(matrices[:, :half, :half])
    off_diagonal = matrices[:, half:, :half] @ first.mT
    second = _compute_inverse_cholesky(matrices[:, half:, half:] - off_diagonal @ off_diagonal.mT)
    inverse = np.zeros_like(matrices)
    inverse[:, :half, :half], inverse[:, half:, half:] = first, second
    inverse[:, half:, :half] = -second @ off_diagonal @ first
    return inverse


def _invert_factor_by_elimination(matrices: FloatArray) -> FloatArray:
    """Return L⁻¹ for small `matrices` LLᵀ (n, d, d), by row-reducing all [LLᵀ | I] to [Lᵀ | L⁻¹] at once."""
    count, size = matrices.shape[:2]
    rows = np.zeros((size, 2 * size, count), matrices.dtype)
    rows[:, :size], rows[:, size:] = matrices.transpose(1, 2, 0), np.eye(size)[..., np.newaxis]
    for k in range(size):
        pivot = rows[k, k : size + k + 1]
        pivot /= np.sqrt(pivot[0])
        rows[k + 1 :, k : size + k + 1] -= pivot[1 : size - k, np.newaxis] * pivot
    return np.ascontiguousarray(rows[:, size:].transpose(2, 0, 1))
