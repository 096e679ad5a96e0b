"""The layout of a "stack" payload: a level map, a transform that predicts the levels, and a residual."""

import math
import struct
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any

import numpy as np

from imgsvd.codec.constants import (
    FRACTION_BITS,
    KLT,
    MAX_KLT_PLANES,
    MAX_STACK_SAMPLES,
    PYRAMID_AXES,
    VECTOR_BITS,
)
from imgsvd.codec.entropy.queues import read_queues, write_queues
from imgsvd.codec.entropy.tiles import read_tiles, write_tiles
from imgsvd.codec.fields import (
    PayloadReader,
    encode_varint,
    make_corruption_error,
    require_range,
    require_valid,
)
from imgsvd.codec.wavelet.blocks import BLOCK_KIND, BlockTransform, choose_level_dtype, get_padded_shape
from imgsvd.codec.wavelet.fitting import ArrayWriter
from imgsvd.codec.wavelet.levels import LevelMap
from imgsvd.codec.wavelet.neighbors import from_phases, get_phase_shape
from imgsvd.codec.wavelet.passes import ArrayReader, PassPlan, ResidualCoding, run_passes
from imgsvd.codec.wavelet.transform import QuantizedTransform
from imgsvd.utils.arrays import Array, IntArray
from imgsvd.utils.threads import map_threaded

# The tile shapes (layers, rows, columns) that gave the smallest files on the data of benchmarks/stacks.py.
VECTOR_TILE, COEFFICIENT_TILE, RESIDUAL_TILE = (8, 1, 8), (4, 4, 4), (4, 8, 8)


def write_payload(
    level_map: LevelMap, transform: QuantizedTransform, residual_step: int, arrays: list[ArrayWriter]
) -> bytes:
    """Return the payload. `arrays` holds the coded vectors (if any), coefficients and residual (if any)."""
    header = level_map.to_bytes() + struct.pack("<Bfb", transform.kind, transform.step, transform.bias)
    header += b"".join(map(encode_varint, [transform.mean, *transform.coefficients.shape, residual_step]))
    plans = b"".join(array.plan.to_bytes() for array in arrays)
    return header + plans + write_queues([array.queues for array in arrays])


def decode_payload(data: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return the samples of `shape` (F, H, W, C) and `dtype` from the payload `data`."""
    require_range("a chunk's sample count", math.prod(shape), 1, MAX_STACK_SAMPLES)
    frames, height, width, channels = shape
    reader, layer_shape = PayloadReader(data), (channels * frames, height, width)
    with np.errstate(all="ignore"):  # corrupt values may overflow, which only yields wrong samples
        level_map = LevelMap.from_reader(reader, dtype, math.prod(shape))
        if not level_map.max_level:
            return np.full(shape, level_map.values[0])
        is_fast = reader.unread[:1] == bytes([BLOCK_KIND])
        levels = (_read_block_levels if is_fast else _read_levels)(reader, level_map, layer_shape)
        return restore_samples(level_map, levels, shape)


def write_block_payload(
    level_map: LevelMap, transform: BlockTransform, residual_step: int, residual: IntArray
) -> bytes:
    """Return the payload of `effort="fast"`. `residual` is in `residual_step`s, and unused if that is 0."""
    header = level_map.to_bytes() + struct.pack("<Bfb", BLOCK_KIND, transform.step, transform.basis_bits)
    header += b"".join(map(encode_varint, [transform.mean, len(transform.coefficients), residual_step]))
    assert transform.vectors is not None
    arrays = [(transform.vectors[:, np.newaxis], VECTOR_TILE), (transform.coefficients, COEFFICIENT_TILE)]
    arrays += [(residual, RESIDUAL_TILE)] * bool(residual_step)
    return header + b"".join(map_threaded(lambda pair: write_tiles(*pair), arrays, arrays[-1][0].size))


def _read_block_levels(reader: PayloadReader, level_map: LevelMap, shape: tuple[int, ...]) -> IntArray:
    """Read the levels of `shape` (layers, rows, columns) that `write_block_payload` coded."""
    _, transform_step, basis_bits = reader.read_struct("<Bfb")
    mean, plane_count, step = (reader.read_varint() for _ in range(3))
    require_valid(
        0 < transform_step < math.inf, f"the transform's step must be positive, got {transform_step}"
    )
    require_range("basis_bits", basis_bits, 0, VECTOR_BITS)
    require_range("the mean level", mean, 0, level_map.max_level)
    require_range("the plane count", plane_count, 1, min(shape[0], shape[1] * shape[2], MAX_KLT_PLANES))
    require_range("the residual step", step, 0, 2 * level_map.max_level + 1)
    vectors = read_tiles(reader, get_padded_shape((plane_count, 1, shape[0])))[:, 0]
    coefficients = read_tiles(reader, get_padded_shape((plane_count, *shape[1:])))
    transform = BlockTransform(BLOCK_KIND, transform_step, 0, mean, coefficients, vectors, basis_bits)
    dtype = choose_level_dtype(level_map, step)

    def predict_levels() -> IntArray:
        return transform.predict_levels(level_map, shape, dtype)

    def read_residual() -> IntArray:
        return np.multiply(read_tiles(reader, shape), step, dtype=dtype, casting="unsafe")

    levels, *residuals = map_threaded(call, [predict_levels] + [read_residual] * bool(step), math.prod(shape))
    for residual in residuals:
        levels += residual
    reader.check_exhausted()
    return levels


def _read_levels(reader: PayloadReader, level_map: LevelMap, shape: tuple[int, ...]) -> IntArray:
    """Read the levels of `shape` (layers, rows, columns) as an array of phases."""
    kind, transform_step, bias = reader.read_struct("<Bfb")
    mean, *coded_shape, step = (reader.read_varint() for _ in range(5))
    require_range("the transform kind", kind, 0, max(PYRAMID_AXES))
    if kind == KLT:
        max_planes = min(max(MAX_KLT_PLANES**2, math.prod(shape)) // shape[0], MAX_KLT_PLANES)
        require_range("a KLT's plane count", coded_shape[0], 1, max_planes)
    if not all(0 < length <= limit for length, limit in zip(coded_shape, shape, strict=True)):
        raise make_corruption_error(f"coded_shape must be nonempty and within {shape}, got {coded_shape}")
    require_range("the residual step", step, 0, 2 * level_map.max_level + (2 << FRACTION_BITS))
    shapes = [(1, coded_shape[0], shape[0])] * (kind == KLT) + [tuple(coded_shape)] + [shape] * bool(step)
    plans = [PassPlan.from_reader(reader, array_shape) for array_shape in shapes]
    dtypes = [np.int32] * (len(shapes) - 1) + [level_map.dtype if step else np.int32]
    queues = read_queues(reader, list(zip(map(math.prod, shapes), dtypes, strict=True)))

    def read_array(index: int, residual: ResidualCoding | None = None) -> IntArray:
        phases = run_passes(ArrayReader(plans[index], queues[index]), plans[index], residual)
        return phases if residual else from_phases(phases, plans[index].shape, np.int32)

    def predict_levels() -> IntArray:
        vectors, coefficients = read_array(0)[0] if kind == KLT else None, read_array(kind == KLT)
        transform = QuantizedTransform(kind, transform_step, bias, mean, coefficients, vectors)
        return transform.predict_levels(level_map, shape)

    if not step:
        return predict_levels()
    if should_snap_to_counts(level_map, step):  # only then does the residual depend on the prediction
        return read_array(-1, ResidualCoding(predict_levels(), step, True))
    residual = ResidualCoding(np.zeros(get_phase_shape(shape), level_map.dtype), step, False)
    tasks: list[Callable[[], IntArray]] = [partial(read_array, -1, residual), predict_levels]
    values, levels = map_threaded(call, tasks, math.prod(shape))
    return np.add(levels, values, out=levels)


def should_snap_to_counts(level_map: LevelMap, step: int) -> bool:
    """Return whether the residual `step` is exactly one count, which preserves the counts."""
    return bool(level_map.fraction_bits) and step == 1 << level_map.fraction_bits


def to_layers(samples: Array) -> Array:
    """Return `samples` (F, H, W, C) as layers (C · F, H, W), with all frames of a channel adjacent."""
    return np.moveaxis(samples, -1, 0).reshape(-1, *samples.shape[1:3])


def restore_samples(level_map: LevelMap, levels: IntArray, shape: tuple[int, ...]) -> Array:
    """Return the samples of `shape` (F, H, W, C) for `levels`, as layers or phases, and overwrite those."""
    frames, height, width, channels = shape
    layers = level_map.to_samples(levels)
    if layers.ndim == 4:
        layers = from_phases(layers, (channels * frames, height, width), layers.dtype)
    return np.moveaxis(layers.reshape(channels, frames, height, width), 0, -1)
