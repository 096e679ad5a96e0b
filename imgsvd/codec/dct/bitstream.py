"""Serialization of a `DCTModel`: a block of varint counts, followed by the entropy-coded arrays."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from imgsvd.codec import constants
from imgsvd.codec.constants import CELL_SIDE, PERCEPTUAL_FLAG, PRECISE_FLAG, TRANSPOSED_FLAG, VERSION_2_FLAG
from imgsvd.codec.dct import contexts
from imgsvd.codec.dct.bases import CayleyParameters, build_cosine_bases
from imgsvd.codec.dct.contexts import CoefficientContext
from imgsvd.codec.dct.lapping import PatchTiling
from imgsvd.codec.dct.model import (
    ChannelGroup,
    DCTModel,
    PlaneLayer,
    StepOffsets,
    get_coded_shape,
    get_grid_shape,
    iter_channel_groups,
    list_layer_slices,
    list_pyramid_shapes,
    list_strips,
)
from imgsvd.codec.dct.tiling import PartitionChoices, upsample_nearest
from imgsvd.codec.entropy.run_length import EntropyDecoder, EntropyEncoder
from imgsvd.codec.fields import PayloadReader, encode_block, encode_varint, require_range, require_valid
from imgsvd.utils.arrays import IntArray


def write_model(model: DCTModel, shape: tuple[int, ...]) -> bytes:
    flags = VERSION_2_FLAG | PRECISE_FLAG * model.uses_float64
    flags |= PERCEPTUAL_FLAG * model.perceptual | TRANSPOSED_FLAG * model.transposed
    counts, encoder = [model.step_code + constants.MAX_STEP_CODE, flags], EntropyEncoder()
    grid = get_grid_shape(*get_coded_shape(shape, model.transposed)[1:3])
    for group in model.groups:
        counts += [len(group.vectors), *group.precisions, group.filter_weights is not None]
        encoder.write_batch(np.diff(group.means, prepend=0), constants.MEAN_CLASS)
        encoder.write_batch(group.vectors, constants.VECTOR_CLASS)
        if group.filter_weights is not None:
            encoder.write_batch(group.filter_weights, constants.FILTER_CLASS)
        for index, layer in enumerate(group.layers):
            counts += [len(coefficients) for coefficients in layer.coefficients]
            _write_choices(encoder, layer.choices, index)
            if layer.steps is not None:
                _write_steps(encoder, layer.steps, layer.choices, index)
            encoder.write_batch(np.diff(layer.top, prepend=0), constants.TOP_CLASS)
            layer_contexts = iter_contexts(layer, group.layers[:index], grid, len(group.vectors))
            for coefficients, context in zip(layer.coefficients, layer_contexts, strict=True):
                _write_coefficients(encoder, coefficients, context)
    return encode_block(b"".join(map(encode_varint, counts))) + encoder.finish()


def read_model(data: memoryview, shape: tuple[int, ...]) -> DCTModel:
    reader = PayloadReader(data)
    counts, decoder = PayloadReader(reader.read_block()), EntropyDecoder(reader)
    step_code = (
        _read_count(counts, "the biased step code", 2 * constants.MAX_STEP_CODE) - constants.MAX_STEP_CODE
    )
    flags = _read_count(counts, "flags", PRECISE_FLAG | VERSION_2_FLAG | PERCEPTUAL_FLAG | TRANSPOSED_FLAG)
    perceptual, transposed = bool(flags & PERCEPTUAL_FLAG), bool(flags & TRANSPOSED_FLAG)
    shape = get_coded_shape(shape, transposed)
    grid = get_grid_shape(*shape[1:3])
    iter_headers = _iter_perceptual_group_headers if perceptual else _iter_group_headers
    groups = [_read_group(counts, decoder, header, grid, flags) for header in iter_headers(counts, shape)]
    counts.check_exhausted()
    decoder.finish()
    return DCTModel(step_code, bool(flags & PRECISE_FLAG), groups, perceptual, transposed)


def iter_contexts(
    layer: PlaneLayer, previous_layers: list[PlaneLayer], grid: tuple[int, int], plane_count: int
) -> Iterator[CoefficientContext]:
    """Yield the context of each array in `layer.coefficients`. Each depends only on the arrays before it."""
    first_layers = (coefficients[:, :1] for first in previous_layers for coefficients in first.coefficients)
    activity = np.zeros(layer.top.shape, np.float32)
    for level, shape in enumerate(list_pyramid_shapes(grid)[1:]):
        yield CoefficientContext(constants.COARSE_CELL_SIDE, activity, next(first_layers, None))
        activity = contexts.compute_activity(layer.coarse[level], shape)
    for cells in list_strips(grid, plane_count):
        yield CoefficientContext(CELL_SIDE, activity[:, cells], next(first_layers, None))


def _read_count(counts: PayloadReader, name: str, maximum: int, minimum: int = 0) -> int:
    value = counts.read_varint()
    require_range(name, value, minimum, maximum)
    return value


class _GroupHeader(NamedTuple):
    """A group's channels, its plane count, and the number of planes in its first layer."""

    channels: tuple[slice, ...]
    plane_count: int
    leading_count: int


def _iter_group_headers(counts: PayloadReader, shape: tuple[int, ...]) -> Iterator[_GroupHeader]:
    for channels in iter_channel_groups(shape):
        plane_count = _read_count(counts, "plane_count", _count_channels(channels), minimum=1)
        yield _GroupHeader(channels, plane_count, 1)


def _iter_perceptual_group_headers(counts: PayloadReader, shape: tuple[int, ...]) -> Iterator[_GroupHeader]:
    """Yield the group headers. A group has one plane per channel, so its plane count gives its frames."""
    frames, _, _, bands = shape
    require_valid(bands in (1, 3), f"a perceptual payload must have 1 or 3 bands, got {bands}")
    start = 0
    while start < frames:
        max_planes = bands * min(frames - start, constants.MAX_MIXED_FRAMES)
        plane_count = _read_count(counts, "plane_count", max_planes, minimum=1)
        frame_count, remainder = divmod(plane_count, bands)
        require_valid(not remainder, f"plane_count must be a multiple of {bands}, got {plane_count}")
        yield _GroupHeader(np.s_[start : start + frame_count, :, :, 0:bands], plane_count, frame_count)
        start += frame_count


def _count_channels(channels: tuple[slice, ...]) -> int:
    frames, _, _, bands = channels
    return int((frames.stop - frames.start) * (bands.stop - bands.start))


def _read_group(
    counts: PayloadReader, decoder: EntropyDecoder, header: _GroupHeader, grid: tuple[int, int], flags: int
) -> ChannelGroup:
    channel_count, plane_count = _count_channels(header.channels), header.plane_count
    precisions = np.array(
        [_read_count(counts, "precision", constants.MAX_PRECISION) for _ in range(plane_count)]
    )
    has_filter = _read_count(counts, "has_filter", 0 if flags & PERCEPTUAL_FLAG else 1)
    means = np.cumsum(decoder.read_class((channel_count,), constants.MEAN_CLASS))
    vectors = decoder.read_class((plane_count, channel_count), constants.VECTOR_CLASS)
    cayley = {} if flags & VERSION_2_FLAG else _read_cayley(decoder)
    weights = decoder.read_class(constants.FILTER_SHAPE, constants.FILTER_CLASS) if has_filter else None
    layers: list[PlaneLayer] = []
    for part in list_layer_slices(plane_count, header.leading_count):
        count, choices = part.stop - part.start, _read_choices(decoder, grid, len(layers))
        steps = None
        if flags & PERCEPTUAL_FLAG:
            steps = _read_steps(decoder, count, choices.to_tiling(grid), len(layers))
        top = np.cumsum(
            decoder.read_class((count, *list_pyramid_shapes(grid)[0]), constants.TOP_CLASS), axis=-1
        )
        layer = PlaneLayer(choices, top, [], [], steps)
        for context in iter_contexts(layer, layers, grid, plane_count):
            component_count = _read_count(counts, "component_count", context.cell_size**2 - 1)
            coefficients = _read_coefficients(decoder, component_count, context)
            (layer.strips if context.cell_size == CELL_SIDE else layer.coarse).append(coefficients)
        layers.append(layer)
    return ChannelGroup(header.channels, means, vectors, precisions, cayley, layers, weights)


def _read_cayley(decoder: EntropyDecoder) -> CayleyParameters:
    cayley = {(axis, n): np.zeros((n, n), np.int64) for axis, n in build_cosine_bases(CELL_SIDE)}
    ends = np.cumsum([n * (n - 1) // 2 for _, n in cayley])
    values = decoder.read_class((int(ends[-1]),), constants.CAYLEY_CLASS)
    largest = np.abs(values).max()
    require_valid(
        largest <= constants.CAYLEY_UNITS,
        f"Cayley parameters must be within ±{constants.CAYLEY_UNITS}, got {largest}",
    )
    for matrix, part in zip(cayley.values(), np.split(values, ends[:-1]), strict=True):
        matrix[np.triu_indices(len(matrix), 1)] = part
    return cayley


def _write_choices(encoder: EntropyEncoder, choices: PartitionChoices, index: int) -> None:
    encoder.write_batch(choices.squares, constants.SQUARE_CLASSES[index])
    is_split = upsample_nearest(choices.squares == constants.SPLIT_CHOICE, 2)
    encoder.write_batch(choices.quarters[is_split], constants.QUARTER_CLASSES[index])


def _read_choices(decoder: EntropyDecoder, grid: tuple[int, int], index: int) -> PartitionChoices:
    squares = decoder.read_class(
        get_grid_shape(*grid, constants.SQUARE_SIDE), constants.SQUARE_CLASSES[index]
    )
    split = upsample_nearest(squares == constants.SPLIT_CHOICE, 2)
    quarters = np.zeros(split.shape, np.int64)
    quarters[split] = decoder.read_class((int(split.sum()),), constants.QUARTER_CLASSES[index])
    choices = PartitionChoices(squares, quarters)
    require_valid(choices.is_valid(grid), f"patch shapes must be defined and fit the cell grid {grid}")
    return choices


def _write_steps(encoder: EntropyEncoder, steps: StepOffsets, choices: PartitionChoices, index: int) -> None:
    encoder.write_batch(np.diff(steps.knots, prepend=0), constants.KNOT_CLASS)
    labels = choices.to_tiling(steps.masking.shape).label_patches()
    by_patch = np.zeros(labels.max() + 1, np.int64)
    by_patch[labels] = steps.masking
    encoder.write_batch(np.diff(by_patch, prepend=0), constants.MASKING_CLASSES[index])


def _read_steps(decoder: EntropyDecoder, plane_count: int, tiling: PatchTiling, index: int) -> StepOffsets:
    knots = np.cumsum(
        decoder.read_class((plane_count, len(constants.KNOT_FREQUENCIES)), constants.KNOT_CLASS), axis=-1
    )
    labels = tiling.label_patches()
    masking = np.cumsum(decoder.read_class((int(labels.max()) + 1,), constants.MASKING_CLASSES[index]))[
        labels
    ]
    for values, units in (knots, constants.KNOT_UNITS), (masking, constants.MASKING_UNITS):
        octaves, limit = np.abs(values / units).max(), constants.MAX_STEP_OCTAVES
        require_valid(octaves <= limit, f"step offsets must be within ±{limit} octaves, got {octaves:g}")
    return StepOffsets(knots, masking.astype(np.int8))


def _write_coefficients(encoder: EntropyEncoder, coefficients: IntArray, context: CoefficientContext) -> None:
    integers = contexts.add_margin(coefficients)
    magnitudes = np.zeros(integers.shape, np.float32)
    for stage in contexts.iter_stages(magnitudes, context):
        values = integers[stage.components].take(stage.cells, axis=1)
        encoder.write_batch(values, stage.compute_classes())
        magnitudes[stage.components, stage.cells] = np.abs(values)


def _read_coefficients(decoder: EntropyDecoder, count: int, context: CoefficientContext) -> IntArray:
    decoder.check_remaining(count * context.activity.size)
    plane_count, h, w = context.activity.shape
    magnitudes = np.zeros((count, plane_count * (h + 1) * (w + 1)), np.float32)
    nonzeros = [(np.zeros(0, np.intp), np.zeros(0, np.int64))]
    for stage in contexts.iter_stages(magnitudes, context):
        components, cells, _ = stage
        indices, values = decoder.read_batch(stage.compute_classes().ravel())
        rows = indices // len(cells)
        indices = (rows + components.start) * magnitudes.shape[1] + cells[indices - rows * len(cells)]
        magnitudes.put(indices, np.abs(values))
        nonzeros.append((indices, values))
    indices, values = map(np.concatenate, zip(*nonzeros, strict=True))
    integers = np.zeros(magnitudes.shape, np.min_scalar_type(-int(np.abs(values).max(initial=0)) - 1))
    integers.put(indices, values)
    return contexts.remove_margin(integers, (plane_count, h, w))
