"""The options of a contact sheet, and the tiles and labels of each row. This does not import matplotlib."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from imgsvd import codec
from imgsvd.image import metrics
from imgsvd.image.picture import Picture
from imgsvd.lowrank.rules import ImageRank
from imgsvd.lowrank.sweep import (
    RankSweep,
    as_nonempty_list,
    build_rank_rules,
    collect_bound_checks,
    count_stored_values,
)
from imgsvd.report import labels, text
from imgsvd.report.methods import Method, apply_method, format_error_ratio, validate_methods
from imgsvd.report.source import ImageSource
from imgsvd.report.thumbnails import PixelSize, TileLimits, Viewport, ZoomCrop, get_last_singular_value
from imgsvd.utils.arrays import Float64Array, FloatArray, UInt8Array
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.progress import track_progress

# Four tiles span a full-HD slide, a row of eight spans a 4K slide, and an animation shows two.
SINGLE_IMAGE_TILE_LIMITS = TileLimits(area=510 * 340, width=1920, height=640)
ROW_TILE_LIMITS = TileLimits(area=420 * 315, width=420, height=420)
ANIMATION_TILE_LIMITS = TileLimits(area=720 * 480, width=900, height=720)

MAX_SHEET_ROWS = 50  # a sheet with this many rows has 80 million pixels
DEFAULT_LAYER_COUNT, MAX_LAYER_COUNT = 4, 7  # with the original, they fill one row of a slide

# Maps each list option of codec targets to the `encode` keyword that takes one of its values.
TARGET_KEYWORDS = {"qualities": "quality", "psnrs": "psnr", "sizes": "size"}
LIST_OPTION_EXAMPLES = {
    "ranks": "[5, 20, 50]",
    "energies": "[0.99, 0.999]",
    "relative_errors": "[0.1, 0.05]",
    "qualities": "[70, 85, 95]",
    "psnrs": "[38, 44]",
    "sizes": "[50_000, 200_000]",
}


@dataclass(frozen=True, kw_only=True)
class SheetOptions:
    """The keywords of `contact_sheet` and `plot_layers`, and the other settings that affect the tile size."""

    ranks: Iterable[ImageRank] | None = None
    energies: Iterable[float] | None = None
    relative_errors: Iterable[float] | None = None
    qualities: Iterable[int] | None = None
    psnrs: Iterable[float] | None = None
    sizes: Iterable[int] | None = None
    methods: Mapping[str, Method] | None = None
    reconstructions: Mapping[str, Picture] = field(default_factory=dict)
    columns: int | None = None
    figsize: Sequence[float] | None = None
    center: bool = False
    layers: bool = False
    numbers: bool = False
    residuals: bool = False
    zoom: Sequence[int] | None = None
    frame: int | None = None
    title: bool = True
    footer: bool = True
    image_count: int = 1
    is_animated: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.image_count <= MAX_SHEET_ROWS:
            raise ImgsvdError(
                f"a sheet holds 1 to {MAX_SHEET_ROWS} pictures, got {self.image_count}; make several sheets"
            )
        set_options = [name for name in LIST_OPTION_EXAMPLES if getattr(self, name) is not None]
        if len(set_options) > 1:
            raise ImgsvdError(f"pass either {set_options[0]} or {set_options[1]}, got both; omit one of them")
        for name in set_options:  # an iterator is stored as a list, since every image uses it
            values = as_nonempty_list(getattr(self, name), name, LIST_OPTION_EXAMPLES[name])
            object.__setattr__(self, name, values)
        if self.layers and set_options not in ([], ["ranks"]):
            raise ImgsvdError(f"layers must be selected by rank, got {set_options[0]}; pass ranks instead")
        if self.layers and not all(isinstance(rank, Integral) for rank in self.ranks or ()):
            raise ImgsvdError(
                f"the ranks of layers must be integers, got {self.ranks}; for example [1, 2, 10]"
            )
        validate_methods(self.methods)
        for option in ("center", "numbers", "methods"):
            if self.targets and getattr(self, option):
                raise ImgsvdError(f"{option} requires ranks or energies, got {set_options[0]}; omit {option}")
        if self.columns is not None and not (isinstance(self.columns, Integral) and self.columns >= 1):
            raise ImgsvdError(f"columns must be an integer of at least 1, got {self.columns!r}")
        if self.figsize is not None and not (
            np.shape(self.figsize) == (2,)
            and all(isinstance(side, Real) and 0 < side < math.inf for side in self.figsize)
        ):
            raise ImgsvdError(
                f"figsize must be (width, height) in inches, got {self.figsize!r}; for example (13.33, 7.5)"
            )
        for target in self.targets:
            codec.Target(**target)

    @property
    def targets(self) -> list[dict[str, Any]]:
        """The keyword argument of `encode` for each tile of the patch method."""
        return [
            {keyword: value}
            for name, keyword in TARGET_KEYWORDS.items()
            for value in dict.fromkeys(getattr(self, name) or ())
        ]

    @property
    def tile_limits(self) -> TileLimits:
        if self.is_animated and self.image_count == 1:
            return ANIMATION_TILE_LIMITS
        return ROW_TILE_LIMITS if self.image_count > 1 or self.layers else SINGLE_IMAGE_TILE_LIMITS

    def validate_source(self, source: ImageSource) -> None:
        """Raise `ImgsvdError` if `frame` or the `zoom` pixel is outside the image of `source`."""
        if self.methods:
            source.picture.check_complete()
        frame_count, height, width, _ = source.picture.layout.frames_shape
        if self.frame is not None and not _is_inside([self.frame], [frame_count]):
            raise ImgsvdError(f"frame must be from 0 to {frame_count - 1}, got {self.frame}")
        if self.zoom is not None and not _is_inside(self.zoom, [width, height]):
            raise ImgsvdError(
                f"zoom must be a pixel (x, y) of this {width} × {height} image, got {self.zoom}; "
                f"its center is {width // 2},{height // 2}"
            )

    def build_sweep(self, source: ImageSource) -> RankSweep:
        ranks = self._choose_layer_ranks(source) if self.layers else self.ranks
        return RankSweep(
            source.get_sweep_input(self.center),
            ranks=ranks,
            energies=self.energies,
            relative_errors=self.relative_errors,
            center=self.center,
        )

    def _choose_layer_ranks(self, source: ImageSource) -> list[int]:
        """Return the ranks of the terms to draw for `source`. A single rank selects the terms up to it."""
        max_rank = min(source.picture.layout.frames_shape[1:3])
        decomposition = source.decomposition
        default_rank = max(decomposition.ranks) if decomposition else min(max_rank, DEFAULT_LAYER_COUNT)
        ranks = [rule.rank or 0 for rule in build_rank_rules(self.ranks or [default_rank], None)]
        return ranks if len(ranks) > 1 else [*range(1, min(ranks[0], max_rank, MAX_LAYER_COUNT)), ranks[0]]


def _is_inside(point: Sequence[int], lengths: Sequence[int]) -> bool:
    return np.shape(point) == (len(lengths),) and all(
        isinstance(index, Integral) and 0 <= index < length
        for index, length in zip(point, lengths, strict=True)
    )


class TileMeasurement(NamedTuple):
    """The measurements of one tile. `ranks` has one rank per channel, and is empty for the patch method."""

    ranks: tuple[int, ...]
    quality: metrics.Quality
    isvd_bytes: int


class SheetColumn(NamedTuple):
    """One column of a sheet. Each array has the height and width of a tile."""

    title: str
    notes: list[str]
    pixels: UInt8Array
    crop: UInt8Array | None
    residual: Float64Array | None = None
    term: FloatArray | None = None
    term_note: str = ""
    measurement: TileMeasurement | None = None


class SheetRow(NamedTuple):
    """The columns of one image: the original, then each rank or target, method and reconstruction."""

    name: str
    image_size: PixelSize
    tile_size: PixelSize
    peak: float
    unit: str
    crop: ZoomCrop | None
    columns: list[SheetColumn]
    notes: list[str]

    @property
    def measurements(self) -> list[TileMeasurement]:
        return [column.measurement for column in self.columns if column.measurement]


def build_sheet_row(source: ImageSource, options: SheetOptions) -> tuple[SheetRow, RankSweep | None]:
    """Return the row of `source`, and its rank sweep, which is None if `options` has codec targets.

    The row holds only tiles and measurements, so that the full-size approximations can be freed.
    """
    options.validate_source(source)
    picture = source.picture
    height, width = picture.layout.frames_shape[1:3]
    size = options.tile_limits.fit_size((width, height))
    crop = None if options.zoom is None else ZoomCrop.from_center(options.zoom, (width, height), size)
    frame = labels.find_highest_contrast_frame(picture) if options.frame is None else options.frame
    viewport = Viewport(picture, frame, size, crop)
    sweep = None if options.targets else options.build_sweep(source)
    if sweep is None:
        targets = track_progress(options.targets, "encodings")
        columns = [_build_target_column(viewport, target, options) for target in targets]
    else:
        columns = list(_iter_sweep_columns(viewport, sweep, options))
    for label, image in options.reconstructions.items():
        columns.append(_build_column(viewport, image, options, label)[0])
    pixels, crop_pixels = viewport.render_tile_and_crop(picture)
    original = SheetColumn("original", labels.describe_source(source), pixels, crop_pixels)
    notes = viewport.list_notes(source.name if options.image_count > 1 else "")
    notes += labels.list_sweep_notes(sweep) if sweep else []
    peak, unit = metrics.compute_peak(picture), labels.get_sample_unit(picture)
    return SheetRow(source.name, (width, height), size, peak, unit, crop, [original, *columns], notes), sweep


def _iter_sweep_columns(viewport: Viewport, sweep: RankSweep, options: SheetOptions) -> Iterator[SheetColumn]:
    """Yield the column of each step of `sweep`, followed by one for each method at the same ranks."""
    columns = sweep.map_steps(lambda index: _build_rank_column(viewport, sweep, index, options))
    for index, (column, step) in enumerate(zip(columns, sweep.steps, strict=True)):
        checks = collect_bound_checks(sweep)[index] if options.methods else ()
        yield column._replace(notes=[*column.notes, format_error_ratio(checks)]) if checks else column
        for name, method in (options.methods or {}).items():
            reconstruction, method_checks = apply_method(name, method, step, checks)
            has_residual = any(check.frobenius.error > check.frobenius.tolerance for check in method_checks)
            tile, _ = _build_column(viewport, reconstruction, options, name, has_residual)
            notes = [f"for {labels.format_ranks(step.ranks)}", *tile.notes, format_error_ratio(method_checks)]
            yield tile._replace(notes=notes)


def _build_rank_column(
    viewport: Viewport, sweep: RankSweep, index: int, options: SheetOptions
) -> SheetColumn:
    rule, step, has_residual = sweep.rules[index], sweep.steps[index], labels.has_residual(sweep.steps[index])
    title, *notes = labels.list_step_labels(step, rule, has_residual)
    column, quality = _build_column(viewport, step.to_picture(), options, title, has_residual)
    encoded = codec.encode_factors(step, quality.rmse)
    notes += [*column.notes, labels.format_file_size(len(encoded.data), encoded.quality.psnr, quality.psnr)]
    if options.numbers:
        value_count = sum(count_stored_values(step))
        notes.append(
            f"{value_count:,} numbers ({text.format_proportion(value_count / step.source.color.size)})"
        )
    column = column._replace(notes=notes, measurement=TileMeasurement(step.ranks, quality, len(encoded.data)))
    if not options.layers:
        return column
    subscript = text.format_subscript(max(step.ranks))
    term_note = f"σ{subscript}u{subscript}v{subscript}ᵀ"
    if len(step.factors) == 1:
        term_note += f", σ{subscript} = {text.format_number(get_last_singular_value(step.factors[0]))}"
    return column._replace(term=viewport.render_last_term(step), term_note=term_note)


def _build_target_column(viewport: Viewport, target: Mapping[str, Any], options: SheetOptions) -> SheetColumn:
    data = codec.encode(viewport.original, **target)
    ((name, value),) = target.items()
    titles = {
        "quality": f"quality {value:g}",
        "psnr": f"PSNR ≥ {value:g} dB",
        "size": f"size ≤ {text.format_bytes(value)}",
    }
    column, quality = _build_column(viewport, codec.decode(data), options, titles[name])
    column.notes.append(text.format_bytes(len(data)))
    return column._replace(measurement=TileMeasurement((), quality, len(data)))


def _build_column(
    viewport: Viewport, image: Picture, options: SheetOptions, title: str, has_residual: bool | None = None
) -> tuple[SheetColumn, metrics.Quality]:
    """Return the column of `image`, labeled with its quality, and that quality.

    `has_residual` is as in `format_decibels`, or None if `image` is not the rounding of a float matrix.
    """
    original = viewport.original
    quality, is_high_depth = metrics.compute_quality(original, image), original.dtype.itemsize > 1
    has_residual = quality.rmse > 0 if has_residual is None else has_residual
    notes = [text.format_decibels(quality.psnr, has_residual=has_residual)]
    if not quality.rmse:
        notes += ["once rounded"] * has_residual
    elif has_residual or not text.is_exact(quality.psnr):
        notes += [f"RMSE {text.format_number(quality.rmse)}"] * is_high_depth
        notes += [f"max error {text.format_number(quality.max_error)}"] * (is_high_depth or options.residuals)
    residual = viewport.render_residual(image, quality.peak) if options.residuals else None
    return SheetColumn(title, notes, *viewport.render_tile_and_crop(image), residual), quality
