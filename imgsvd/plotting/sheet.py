"""Contact sheets: an image beside its approximations, with panels, a colorbar and a footer."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from imgsvd.plotting import grid
from imgsvd.plotting.grid import CAPTION_FONT_SIZE, GridCell, GridSection, make_image_panel
from imgsvd.plotting.sheet_rows import MAX_LAYER_COUNT, SheetColumn, SheetOptions, SheetRow
from imgsvd.plotting.style import SECONDARY_COLOR, SIGNED_COLORMAP
from imgsvd.report.labels import CENTERED_NOTE
from imgsvd.report.text import format_number
from imgsvd.report.thumbnails import RESIDUAL_COLORMAP
from imgsvd.utils.arrays import FloatArray


def draw_sheet(rows: Sequence[SheetRow], options: SheetOptions) -> Figure:
    """Draw `rows`. One image's tiles wrap into a grid; several images or a few layers do not wrap."""
    sections, column_count = build_sheet_sections(rows, options), max(len(row.columns) for row in rows)
    is_unwrapped = len(rows) > 1 or (options.layers and column_count <= MAX_LAYER_COUNT + 1)
    columns = options.columns or (column_count if is_unwrapped else None)
    footer = build_sheet_footer(rows, options)
    if options.figsize is not None:
        return grid.draw_fitted_grid(sections, footer, columns, options.figsize)
    return grid.FigureGrid.from_sections(sections, columns).draw(sections, footer)


def build_sheet_sections(rows: Sequence[SheetRow], options: SheetOptions) -> list[GridSection]:
    """Return a section for each of `rows`. Images with the same peak share one residual scale."""
    scales = {row.peak: _build_residual_scale(rows, row.peak) for row in rows}
    sections = []
    for row in rows:
        cells = [_build_cell(row, column, scales[row.peak]) for column in row.columns]
        draw_colorbar = _prepare_colorbar(row, scales[row.peak])
        sections.append(GridSection(row.name if options.title else "", cells, row.tile_size, draw_colorbar))
    return sections


def build_sheet_footer(rows: Sequence[SheetRow], options: SheetOptions) -> list[str]:
    """Return the sentences of the footer, or none if `options.footer` is False."""
    if not options.footer:
        return []
    energy = "" if options.targets else "the retained energy, "
    sentences = [f"Labels give {energy}the PSNR and the size of the .isvd file."]
    if options.methods:
        sentences.append("A ratio is the Frobenius error over its Eckart–Young bound.")
    if options.numbers:
        means = " and any column means" * any(CENTERED_NOTE in row.notes for row in rows)
        sentences.append(f"Rank r stores r(m + n + 1) numbers{means} for each channel of m·n samples.")
    if options.layers:
        sentences.append("Below each partial sum is its last term, scaled independently.")
    if factors := sorted({row.crop.factor for row in rows if row.crop}):
        sentences.append(f"The framed crop is shown at {', '.join(f'{factor}:1' for factor in factors)}.")
    return [*sentences, *dict.fromkeys(note for row in rows for note in row.notes)]


def _build_residual_scale(rows: Sequence[SheetRow], peak: float) -> Normalize:
    """Return a square-root scale, which shows small errors, for the residuals of `rows` with `peak`."""
    residuals = [column.residual for row in rows if row.peak == peak for column in row.columns]
    max_errors = [np.nanmax(residual, initial=0) for residual in residuals if residual is not None]
    return PowerNorm(0.5, 0, float(max(max_errors, default=0)) or 1)


def _build_cell(row: SheetRow, column: SheetColumn, scale: Normalize) -> GridCell:
    has_outline = row.crop and column is row.columns[0]
    top_panel = partial(_draw_crop_outline, row) if has_outline else make_image_panel(column.pixels)
    lower_panels = [] if column.crop is None else [(make_image_panel(column.crop), "")]
    if column.term is not None:
        lower_panels.append((_make_term_panel(column.term), column.term_note))
    if column.residual is not None:
        lower_panels.append((make_image_panel(column.residual, cmap=RESIDUAL_COLORMAP, norm=scale), ""))
    panels = [top_panel, *(panel for panel, _ in lower_panels)]
    return GridCell(column.title, column.notes, panels, [note for _, note in lower_panels])


def _make_term_panel(term: FloatArray) -> Callable[[Axes], object]:
    """Return a panel for `term`: blue to red for (h, w, 1), and RGB around mid-gray for (h, w, 3)."""
    if term.shape[-1] == 1:
        return make_image_panel(term[..., 0], cmap=SIGNED_COLORMAP, norm=Normalize(-1, 1))
    return make_image_panel(np.rint(127.5 * (term + 1)).astype(np.uint8))


def _draw_crop_outline(row: SheetRow, ax: Axes) -> None:
    """Draw the original of `row` with a rectangle around the crop."""
    assert row.crop is not None
    make_image_panel(row.columns[0].pixels)(ax)
    x_scale, y_scale = np.divide(row.tile_size, row.image_size)
    left, top, width, height, _ = row.crop
    corner = left * x_scale - 0.5, top * y_scale - 0.5
    outline = Rectangle(corner, width * x_scale, height * y_scale, fill=False)
    outline.set(edgecolor="white", linewidth=1, path_effects=[withStroke(linewidth=2.5, foreground="black")])
    ax.add_artist(outline)


def _prepare_colorbar(row: SheetRow, scale: Normalize) -> Callable[[Axes], None] | None:
    """Return the function that draws the colorbar of the bottom panels of `row`, if they need one."""
    last_column = row.columns[-1]
    if last_column.residual is not None:
        assert scale.vmax is not None
        magnitude = 10 ** np.floor(np.log10(scale.vmax))
        # These ticks are evenly spaced on a square-root scale.
        ticks = scale.vmax // magnitude * magnitude * np.array([0, 1 / 4, 1])
        mappable = ScalarMappable(scale, RESIDUAL_COLORMAP)
        labels: dict[float, str] = {tick: format_number(tick) for tick in ticks}
        return partial(_draw_colorbar, f"RMS error, {row.unit}", mappable, labels)
    if last_column.term is not None:
        colormap = SIGNED_COLORMAP if last_column.term.shape[-1] == 1 else "gray"
        mappable = ScalarMappable(Normalize(-1, 1), colormap)
        return partial(_draw_colorbar, "term", mappable, {-1: "−", 0: "0", 1: "+"})
    return None


def _draw_colorbar(title: str, mappable: ScalarMappable, ticks: dict[float, str], ax: Axes) -> None:
    colorbar = ax.figure.colorbar(mappable, cax=ax, orientation="horizontal")
    colorbar.set_ticks(list(ticks), labels=list(ticks.values()))
    ax.spines[:].set_visible(False)
    ax.tick_params(labelsize=CAPTION_FONT_SIZE, colors=SECONDARY_COLOR, length=3, pad=2)
    ax.set_title(title, loc="center", y=1, pad=5, fontsize=CAPTION_FONT_SIZE, color=SECONDARY_COLOR)
