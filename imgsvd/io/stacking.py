"""Reading several files as the frames of one stack."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate
from zlib import crc32

from imgsvd.image.labels import select_labels
from imgsvd.image.layout import Layout
from imgsvd.image.stream import Stream, concatenate_blocks
from imgsvd.io.formats import ReadOptions
from imgsvd.io.reading import DEFAULT_OPTIONS, count_frames, open_stream
from imgsvd.utils.arrays import Array
from imgsvd.utils.atomic import StrPath
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.progress import track_progress

# Channel labels in the paths that microscope software writes: Ch1, channel_02, ChanA, and C1, w2 or a dye.
CHANNEL_PATTERN = re.compile(
    r"(?:(?<![A-Za-z])(?i:ch)|Ch)(?i:an|annel)?[ _-]?[0-9]+|(?i:chan(?:nel)?)[ _-]?[A-D](?![a-z])"
)
SHORT_CHANNEL_PATTERN = re.compile(
    r"(?i)(?<![a-z])(?:[cw][0-9]{1,3}(?![0-9])"
    r"|(?:dapi|hoechst|fitc|tritc|e?[cgry]fp|mcherry|tdtomato|cy[357]|red|green|blue)(?![a-z]))"
)
MAX_SHORT_LABEL_COUNT = 6  # more values of such a label are more likely to number columns, wells or frames


@contextmanager
def open_stack(paths: Sequence[StrPath], options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[Stream]:
    """Open the frames of `paths` as one stream with the first file's metadata. One file is open at a time."""
    _check_single_channel(paths)
    with ExitStack() as exit_stack:
        reader = _MultiFileReader(paths, options, exit_stack)
        first = reader.first_stream
        metadata = first.metadata if len(paths) == 1 else replace(first.metadata, durations=None, loop=None)
        layout = _build_stack_layout(first.layout, reader.frame_offsets)
        if len(paths) > 1:  # the first file's coordinates do not cover the other files
            metadata = select_labels(metadata, {layout.frame_axes[0]: None})
        yield replace(first, layout=layout, metadata=metadata, source=reader.read_block)


def _check_single_channel(paths: Sequence[StrPath]) -> None:
    """Raise if `paths` are labeled as different channels, which are not frames of one sequence."""
    for pattern, max_count in (CHANNEL_PATTERN, len(paths)), (SHORT_CHANNEL_PATTERN, MAX_SHORT_LABEL_COUNT):
        labels = {tuple(pattern.findall(str(path))): path for path in reversed(paths)}
        if 1 < len(labels) <= max_count and () not in labels:
            raise ImgsvdError(
                "{} and {} are named as different channels; ".format(*reversed(labels.values()))
                + "pass the files of one channel to --stack, or rename them if they are frames"
            )


class _MultiFileReader:
    """Reads frames across files. `frame_offsets` has each file's first frame index, then the frame count."""

    def __init__(self, paths: Sequence[StrPath], options: ReadOptions, exit_stack: ExitStack) -> None:
        self._paths, self._options, self._exit_stack = paths, options, exit_stack
        frame_counts = (count_frames(path, options) for path in track_progress(paths, "files"))
        self.frame_offsets = [0, *accumulate(frame_counts)]
        self.first_stream = exit_stack.enter_context(open_stream(paths[0], options))
        self._open_streams = {0: self.first_stream}  # at most one, keyed by its file index

    def read_block(self, frames: slice, rows: slice) -> Array:
        offsets = self.frame_offsets
        first, last = (bisect_right(offsets, frame) - 1 for frame in (frames.start, frames.stop - 1))
        blocks = []
        for index in range(first, last + 1):
            local_frames = slice(max(frames.start - offsets[index], 0), frames.stop - offsets[index])
            blocks.append(self._open_file(index).read(local_frames, rows))
        return concatenate_blocks(blocks)

    def _open_file(self, index: int) -> Stream:
        if index not in self._open_streams:
            self._open_streams.clear()
            self._exit_stack.close()
            stream = self._exit_stack.enter_context(open_stream(self._paths[index], self._options))
            self._check_matches_first(stream, self._paths[index])
            self._open_streams[index] = stream
        return self._open_streams[index]

    def _check_matches_first(self, stream: Stream, path: StrPath) -> None:
        first_properties = _list_properties(self.first_stream)
        for actual, expected in zip(_list_properties(stream), first_properties, strict=True):
            if actual != expected:
                raise ImgsvdError(
                    f"{path} has {actual}, but {self._paths[0]} has {expected}; "
                    "the frames of a stack must match, so convert the file or omit --stack"
                )


def _list_properties(stream: Stream) -> list[str]:
    """Describe the properties of `stream` that must be equal in all files of a stack."""
    layout, metadata = stream.layout, stream.metadata
    _, height, width, channel_count = layout.frames_shape
    z_suffix = f", {layout.get_length('Z')} along Z" if "Z" in layout.axes else ""
    alpha_suffix = " with alpha" if layout.has_alpha else ""
    spacing = {axis: tuple(value) for axis, value in sorted((metadata.spacing or {}).items())}
    gdal_xml = (metadata.georeferencing or {}).get("GDAL_METADATA", "")
    scaling = re.findall(r'role="(scale|offset)">([^<]*)', gdal_xml)
    scaling += [item for item in (metadata.imagej or {}).items() if re.fullmatch(r"c(f|\d+)", item[0])]
    profile = metadata.icc_profile
    return [
        f"frames of {width}×{height}×{channel_count} {layout.dtype}{z_suffix}{alpha_suffix}",
        f"the NoData value {metadata.nodata}",
        f"the value scaling {scaling or None}",
        f"the calibration {spacing or None}",
        f"the georeferencing {metadata.extract_spatial().georeferencing}",
        f"the color profile {crc32(profile):08x}" if profile else "no color profile",
        f"the CICP code {metadata.cicp}",
        f"the channel names {metadata.channel_names}",
    ]


def _build_stack_layout(first_layout: Layout, frame_offsets: list[int]) -> Layout:
    """Extend the outermost frame axis of `first_layout` if it is T or F; otherwise prepend an F axis."""
    lengths, frame_count = dict(zip(first_layout.axes, first_layout.shape, strict=True)), frame_offsets[-1]
    outer_axis = first_layout.frame_axes[:1]
    if outer_axis in ("T", "F") or (outer_axis and len(frame_offsets) == 2):
        lengths[outer_axis] = frame_count * lengths[outer_axis] // frame_offsets[1]
    else:
        lengths = {"F": frame_count // frame_offsets[1]} | lengths
    layout = replace(first_layout, shape=tuple(lengths.values()), axes="".join(lengths))
    if layout.frames_shape[0] != frame_count:
        raise ImgsvdError(
            f"the files differ in slice count ({frame_offsets[1]} frames in the first, "
            f"{frame_count} in total); omit --stack"
        )
    return layout
