"""PCA of a collection of files, for `imgsvd pca`. The observations are their images or their pixels."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from imgsvd.image.layout import MAX_SAMPLES, Layout, check_sample_count
from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.image.stream import ALL, BLOCK_SAMPLES, Stream
from imgsvd.linalg.ranks import Rank, RankRule
from imgsvd.pca.model import PCAModel
from imgsvd.pca.outliers import Thumbnails, score_images
from imgsvd.pca.streaming import LazyTable, fit_lazy_table
from imgsvd.pca.table import extract_color, mark_missing
from imgsvd.utils.arrays import Array, FloatArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.progress import track_progress

DEFAULT_RANK = 20

# Larger tables are streamed. An in-memory fit needs up to 20 bytes for each sample.
MAX_IN_MEMORY_SAMPLES = 2**26


class CollectionFile(NamedTuple):
    """An input file: its `path` as specified, its `name` within the collection, and a function to open it."""

    path: str
    name: str
    layout: Layout
    metadata: Metadata
    open: Callable[[], AbstractContextManager[Stream]]

    @classmethod
    def from_picture(cls, path: str, name: str, image: Picture) -> CollectionFile:
        """Return a file whose samples, `image`, are in memory."""
        return cls(path, name, image.layout, image.metadata, partial(_open_picture, image))

    def convert_bands_to_frames(self) -> CollectionFile:
        with self.open() as stream:
            bands = extract_color(stream.read_picture()).swapaxes(0, 3)
        return self.from_picture(self.path, self.name, Picture(bands, is_stack=True, has_alpha=False))


@dataclass(frozen=True, kw_only=True)
class PCAOptions:
    """The options of a fit. If neither `rank` nor `energy` is set, the rank is `DEFAULT_RANK`."""

    rank: Rank | None = None
    energy: float | None = None
    standardize: bool = False
    max_samples: int = MAX_SAMPLES

    @property
    def fixed_rank(self) -> int | None:
        return None if self.rank == "auto" else self.rank

    @property
    def max_in_memory_samples(self) -> int:
        return min(MAX_IN_MEMORY_SAMPLES, self.max_samples)

    @property
    def block_samples(self) -> int:
        return min(BLOCK_SAMPLES, self.max_samples)

    def fit_model(self, table: LazyTable) -> PCAModel:
        """Return the model of `table`, with at most N − 1 components for N rows."""
        rank = None if self.energy else min(self.fixed_rank or DEFAULT_RANK, table.row_count - 1)
        rule = RankRule(rank="auto" if self.rank == "auto" else rank, energy=self.energy)
        limit = self.max_samples if rule.is_auto else self.max_in_memory_samples
        if rule.is_auto:  # the threshold needs all singular values
            check_sample_count((table.row_count, table.column_count), limit, "the table for --rank auto")
        model = fit_lazy_table(table, rule, standardize=self.standardize, max_in_memory_samples=limit)
        return replace(model, rule=RankRule(rank=len(model.components))) if rule.is_auto else model


class Observation(NamedTuple):
    """The source of an image. `frame_index` starts at 0, and is None if `file` has a single frame."""

    file: CollectionFile
    frame_index: int | None


class ImagePCA:
    """PCA in which the frames of compatible `files`, or the bands of a single image, are the observations."""

    def __init__(self, files: Sequence[CollectionFile], options: PCAOptions) -> None:
        if len(files) == 1 and files[0].layout.frames_shape[0] == 1:
            files = [files[0].convert_bands_to_frames()]
        self._table, self._shape = _build_image_table(files, options.block_samples), _get_image_shape(files)
        if self._table.row_count < 2:
            raise ImgsvdError(
                f"PCA needs at least 2 pictures, got {self._table.row_count}; pass a directory or a stack"
            )
        self._rank = options.fixed_rank
        self.model = replace(options.fit_model(self._table), shape=self._shape[: 2 + (self._shape[2] > 1)])
        self.observations = [
            Observation(file, index if file.layout.frames_shape[0] > 1 else None)
            for file in files
            for index in range(file.layout.frames_shape[0])
        ]

    @cached_property
    def scores(self) -> FloatArray:
        """The component scores (N, r) of the images."""
        return np.concatenate([self.model.transform(block) for block in self._table.iter_blocks()])

    @cached_property
    def outlier_scores(self) -> FloatArray:
        blocks = (block.reshape(-1, *self._shape) for block in self._table.iter_blocks())
        thumbnails = Thumbnails.from_blocks(blocks, self._table.row_count)
        return score_images(thumbnails, RankRule(rank=self._rank) if self._rank else None)

    @property
    def outlier_order(self) -> list[int]:
        """The indices of the images, by descending outlier score."""
        return [int(index) for index in np.argsort(-self.outlier_scores, kind="stable")]

    @property
    def groups(self) -> list[str] | None:
        """Each image's subdirectory, or its file for stacks in one directory, or None for a single stack."""
        names = [file.name for file, _ in self.observations]
        directories = [str(PurePosixPath(name).parent) for name in names]
        if len(set(directories)) > 1 or any(index is None for _, index in self.observations):
            return directories
        return names if len(set(names)) > 1 else None

    def read_image(self, index: int) -> Array:
        """Return the samples (H, W, C) of observation `index`."""
        file, start = self.observations[index].file, self.observations[index].frame_index or 0
        with file.open() as stream:
            return np.asarray(_read_images(stream, slice(start, start + 1), self._shape)[0])


class PixelPCA:
    """PCA in which the pixels are the observations, and the bands of compatible `files` the variables."""

    def __init__(self, files: Sequence[CollectionFile], options: PCAOptions) -> None:
        self._table, self._first_file = _build_pixel_table(files, options.block_samples), files[0]
        if min(self._table.row_count, self._table.column_count) < 2:
            raise ImgsvdError(
                "PCA needs at least 2 pictures, or 2 pixels of 2 bands, got a pixels × bands table of "
                f"{self._table.row_count:,} × {self._table.column_count:,}; "
                "pass a directory, a stack or a cube"
            )
        min_rank = options.fixed_rank or (1 if options.energy or options.rank else DEFAULT_RANK)
        self._validate_map_size(min_rank, options.max_samples)
        self.model = replace(options.fit_model(self._table), columns=_list_band_names(files))
        self._validate_map_size(len(self.model.components), options.max_samples)

    @cached_property
    def score_maps(self) -> Picture:
        """The scores (H, W, r) on the grid of the first file, with NaN for pixels that have no known band."""
        rank = len(self.model.components)
        scores, start = np.empty((self._table.row_count, rank), np.float32), 0
        for block in self._table.iter_blocks():
            block_scores, start = scores[start : start + len(block)], start + len(block)
            block_scores[...] = self.model.transform(block)
            block_scores[np.isnan(block).all(axis=1)] = np.nan
        spatial = self._first_file.metadata.extract_spatial()
        spacing = {axis: step for axis, step in (spatial.spacing or {}).items() if axis in "YX"}
        return Picture(
            scores.reshape(*self._first_file.layout.frames_shape[1:3], rank),
            axes="YXC",
            dpi=spatial.dpi,
            spacing=spacing or None,
            georeferencing=spatial.georeferencing,
            nodata=np.nan if np.isnan(scores[:, 0]).any() else None,
            channel_names=tuple(f"PC {index + 1}" for index in range(rank)),
        )

    def _validate_map_size(self, rank: int, max_samples: int) -> None:
        if (sample_count := self._table.row_count * min(rank, self._table.column_count)) > max_samples:
            raise ImgsvdError(
                f"the score maps would have {sample_count:,} samples, over the limit of {max_samples:,}; "
                "lower --rank or raise --max-samples"
            )


def find_mismatched_files(files: Sequence[CollectionFile], *, as_bands: bool) -> dict[int, str]:
    """Return a message, by index, for the `files` whose size or, unless `as_bands`, type is not the mode."""
    formats = [_describe_layout(file.layout, with_type=not as_bands) for file in files]
    expected = Counter(formats).most_common(1)[0][0]
    example = files[formats.index(expected)].path
    mismatches = ((index, actual) for index, actual in enumerate(formats) if actual != expected)
    return {index: f"it is {actual}, but {example} is {expected}" for index, actual in mismatches}


def _get_image_shape(files: Sequence[CollectionFile]) -> tuple[int, int, int]:
    """Return the common shape (H, W, C) of `files`. Grayscale images are broadcast to match color ones."""
    return max(file.layout.color_shape[1:] for file in files)


def _read_images(stream: Stream, frames: slice, shape: tuple[int, int, int]) -> Array:
    """Return `frames` of `stream` as (N, *shape), without alpha and with NaN for missing samples."""
    color = extract_color(stream.read_picture(frames))
    return np.broadcast_to(color, (len(color), *shape))


def _build_image_table(files: Sequence[CollectionFile], block_samples: int) -> LazyTable:
    """Return a table with a row for each frame of `files`, in blocks of `block_samples` entries."""
    shape = _get_image_shape(files)
    row_count = sum(file.layout.frames_shape[0] for file in files)
    column_count = shape[0] * shape[1] * shape[2]

    def iter_rows() -> Iterator[Array]:
        for file in files:
            with file.open() as stream:
                for frames in stream.split_frame_blocks():
                    yield from _read_images(stream, frames, shape).reshape(-1, column_count)

    def iter_blocks() -> Iterator[Array]:
        rows = iter_rows()  # a block may span several small files
        blocks = list(iter_row_blocks((row_count, column_count), block_samples))
        for block in track_progress(blocks, "blocks"):
            yield np.array([next(rows) for _ in range(block.start, block.stop)])

    return LazyTable(row_count, column_count, iter_blocks)


def _build_pixel_table(files: Sequence[CollectionFile], block_samples: int) -> LazyTable:
    """Return a table with a row for each pixel, and a column for each channel of each frame of `files`."""
    height, width, _ = _get_image_shape(files)
    band_count = sum(file.layout.color_shape[0] * file.layout.color_shape[3] for file in files)

    def iter_blocks() -> Iterator[Array]:
        with files[0].open() as first_stream:  # there may be too many other files to keep open
            blocks = list(iter_row_blocks((height, width, band_count), block_samples))
            for rows in track_progress(blocks, "blocks"):
                columns = [_flatten_pixels(first_stream.read_picture(ALL, rows))]
                for file in files[1:]:
                    with file.open() as stream:
                        columns.append(_flatten_pixels(stream.read_picture(ALL, rows)))
                yield np.hstack(columns)

    return LazyTable(height * width, band_count, iter_blocks)


def _list_band_names(files: Sequence[CollectionFile]) -> tuple[str, ...] | None:
    """Return the column names of the pixel table of `files`, or None for the unnamed bands of one image."""
    names = []
    for file in files:
        frame_count, _, _, channel_count = file.layout.color_shape
        channel_names = file.metadata.channel_names or ()
        for frame, channel in np.ndindex(frame_count, channel_count):
            default = f"band {channel + 1}" * (channel_count > 1)
            band = channel_names[channel] if channel < len(channel_names) else default
            parts = file.name * (len(files) > 1), f"frame {frame}" * (frame_count > 1), band
            names.append(", ".join(filter(None, parts)))
    is_default = names == [f"band {index + 1}" for index in range(len(names))]
    return None if is_default else tuple(names)


def _open_picture(image: Picture) -> AbstractContextManager[Stream]:
    return nullcontext(Stream.from_picture(image))


def _flatten_pixels(image: Picture) -> Array:
    """Return `image` as (H·W, F·C). Alpha 0 counts as missing: GDAL uses it for pixels outside a scene."""
    color = extract_color(image)
    if image.alpha is not None and not image.alpha.all():
        color = mark_missing(color, image.alpha[..., np.newaxis] == 0)
    color = np.moveaxis(color, 0, 2)
    return color.reshape(color.shape[0] * color.shape[1], -1)


def _describe_layout(layout: Layout, *, with_type: bool) -> str:
    _, height, width, channel_count = layout.color_shape
    bands = "" if channel_count in (1, 3) else f" with {channel_count} bands"
    return f"{width}×{height}" + f" {layout.dtype}{bands}" * with_type
