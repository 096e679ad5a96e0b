"""A selection: sorted, distinct indices of frames, rows, columns and channels, in every combination."""

import threading
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from imgsvd.image.stream import BLOCK_SAMPLES, Stream
from imgsvd.utils.arrays import Array, IntArray, get_mask

type AxisIndices = IntArray | range  # a range has the step 1
type Selection = Sequence[AxisIndices]
type SelectionReader = Callable[[Selection], Array]


def shift_indices(indices: AxisIndices, offset: int) -> AxisIndices:
    """Return `indices` plus `offset`, as a range if they are consecutive."""
    first, stop = int(indices[0]), int(indices[-1]) + 1
    return range(first + offset, stop + offset) if stop - first == len(indices) else np.add(indices, offset)


def select_samples(samples: Array, selection: Selection) -> Array:
    """Return the nonempty `selection` of `samples`, as a view if its indices are consecutive."""
    samples = samples[tuple(slice(indices[0], indices[-1] + 1) for indices in selection)]
    for axis, indices in enumerate(selection):
        if len(indices) < samples.shape[axis]:
            samples = samples[(slice(None),) * axis + (np.subtract(indices, indices[0]),)]
    return samples


def make_selection_reader(stream: Stream) -> SelectionReader:
    """Adapt `stream`, which is not thread-safe and returns whole rows, by reading it in blocks."""
    lock, (_, _, width, channel_count) = threading.Lock(), stream.layout.frames_shape

    def read_selection(selection: Selection) -> Array:
        frames, rows = np.asarray(selection[0]), np.asarray(selection[1])
        samples = np.empty(tuple(map(len, selection)), stream.layout.dtype)
        row_limit = max(BLOCK_SAMPLES // (width * channel_count), 1)
        frame_limit = max(row_limit // (int(rows[-1] - rows[0]) + 1), 1)
        row_parts = _split_at_changes((rows - rows[0]) // row_limit)
        positions = np.arange(len(frames))
        with lock:  # a block has consecutive frames, since skipping a frame costs nothing
            for frame_part in _split_at_changes(frames - positions + positions // frame_limit):
                for row_part in row_parts:
                    part_frames, part_rows = frames[frame_part], rows[row_part]
                    block = stream.read(*(slice(i[0], i[-1] + 1) for i in (part_frames, part_rows)))
                    block = select_samples(
                        block, [range(len(block)), part_rows - part_rows[0], *selection[2:]]
                    )
                    if get_mask(block) is not None:
                        samples = np.ma.asarray(samples)
                    samples[frame_part, row_part] = block
        return samples

    return read_selection


def _split_at_changes(labels: IntArray) -> list[slice]:
    """Return a slice for each run of equal `labels`."""
    bounds = [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(labels)]
    return [slice(start, stop) for start, stop in pairwise(bounds)]
