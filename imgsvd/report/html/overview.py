"""The overview page of several images: sortable tables whose rows link to the details of each image."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from imgsvd import io
from imgsvd.image.picture import Picture
from imgsvd.linalg.ranks import RankRule
from imgsvd.lowrank.sweep import RankSweep
from imgsvd.report import columns, labels
from imgsvd.report.html.page import render_page
from imgsvd.report.labels import find_highest_contrast_frame
from imgsvd.report.measure import Measurement, select_total_rows
from imgsvd.report.source import ImageSource
from imgsvd.report.text import escape_control_characters, format_bytes, format_count
from imgsvd.report.thumbnails import PixelSize, TileLimits, Viewport, to_data_url

TILE_LIMITS = TileLimits(area=300 * 200, width=400, height=300)  # about 60 kB per image
SMALL_TILE_LIMITS = TileLimits(area=168 * 112, width=224, height=168)  # about 20 kB per image
SMALL_TILE_THRESHOLD = 200  # an overview of more images than this uses the small tiles
# An image whose ranks end below this fraction of the highest rank does not affect the initial rank.
SMALL_IMAGE_RANK_FRACTION = 1 / 4
TILE_JPEG_QUALITY = 80  # JPEG artifacts at this quality are much smaller than those of a low rank


class OverviewEntry(NamedTuple):
    """The labels, tiles and measurements of one image in an overview."""

    name: str
    labels: list[str]
    tile_size: PixelSize
    tiles: list[tuple[str, str]]  # (caption, data URL) of the original, then of each rank rule
    total_rows: dict[RankRule, Measurement]
    tables: list[columns.MeasurementTable]
    notes: list[str]


class OverviewRow(NamedTuple):
    """A row of the overview tables, and the indices of the rank rules for which it is displayed."""

    image_number: int
    entry: OverviewEntry
    measurement: Measurement
    rule_indices: list[int]


def build_overview_entry(
    source: ImageSource, sweep: RankSweep, rows: list[Measurement], count: int = 1
) -> OverviewEntry:
    """Return the entry of `source` for an overview of `count` images."""
    picture = source.picture
    height, width = picture.layout.frames_shape[1:3]
    size = (TILE_LIMITS if count <= SMALL_TILE_THRESHOLD else SMALL_TILE_LIMITS).fit_size((width, height))
    viewport = Viewport(picture, find_highest_contrast_frame(picture), size, None)

    def render_tile_url(image: Picture) -> str:
        tile = Picture(viewport.render_tile_and_crop(image)[0])
        return to_data_url(io.to_bytes(tile, ".jpg", quality=TILE_JPEG_QUALITY), "jpeg")

    captions = [labels.format_ranks(step.ranks) for step in sweep.steps]
    urls = sweep.map_steps(lambda index: render_tile_url(sweep.steps[index].to_picture()))
    return OverviewEntry(
        escape_control_characters(source.name),
        labels.describe_source(source._replace(file_size=None)),
        size,
        [("original", render_tile_url(picture)), *zip(captions, urls, strict=True)],
        dict(zip(sweep.rules, select_total_rows(rows), strict=True)),
        columns.build_image_tables(rows),
        [*viewport.list_notes(), *labels.list_sweep_notes(sweep)],
    )


def render_overview_page(
    title: str,
    entries: Sequence[OverviewEntry],
    failures: Sequence[tuple[str, str]],
    plots: Mapping[str, str],
) -> bytes:
    """Return the overview page of `entries` as UTF-8 HTML.

    `failures` has the name and error message of each unmeasured file. `plots` is as in `render_page`.
    """
    rules = sorted(dict.fromkeys(rule for entry in entries for rule in entry.total_rows), key=_get_rule_value)
    min_value = SMALL_IMAGE_RANK_FRACTION * _get_rule_value(rules[-1])
    large_entries = [entry for entry in entries if max(map(_get_rule_value, entry.total_rows)) >= min_value]
    common_rules = [rule for rule in rules if all(rule in entry.total_rows for entry in large_entries)]
    overview_rows = list(_iter_overview_rows(entries, rules))
    rows = [overview_row.measurement for overview_row in overview_rows]
    total_bytes = sum(next(iter(entry.total_rows.values())).source_bytes or 0 for entry in entries)
    return render_page(
        "overview.html",
        rows,
        plots,
        title=escape_control_characters(title),
        summary=[f"{len(entries):,} measured", f"{len(failures):,} failed", format_bytes(total_bytes)],
        entries=entries,
        overview_rows=overview_rows,
        rule_options=[(labels.format_rank_rule(rule), _format_rule_note(rule, entries)) for rule in rules],
        default_rule_index=rules.index((common_rules or rules)[-1]),
        tables=columns.build_overview_tables(rows),
        notes=[labels.CENTERED_NOTE] * rows[0].centered,
        failures=[tuple(map(escape_control_characters, failure)) for failure in failures],
    )


def _get_rule_value(rule: RankRule) -> float:
    return rule.rank or rule.min_energy or 0


def _iter_overview_rows(entries: Sequence[OverviewEntry], rules: Sequence[RankRule]) -> Iterator[OverviewRow]:
    """Yield the rows of each of `entries`, assigning each of `rules` to the nearest measured rule."""
    for image_number, entry in enumerate(entries, 1):
        nearest_rules = [_find_nearest_rule(rule, entry.total_rows) for rule in rules]
        for rule, row in entry.total_rows.items():
            indices = [index for index, nearest in enumerate(nearest_rules) if nearest == rule]
            yield OverviewRow(image_number, entry, row, indices)


def _find_nearest_rule(rule: RankRule, measured: Collection[RankRule]) -> RankRule:
    value = _get_rule_value(rule)
    return min(measured, key=lambda other: (other != rule, abs(_get_rule_value(other) - value)))


def _format_rule_note(rule: RankRule, entries: Sequence[OverviewEntry]) -> str:
    count = sum(rule not in entry.total_rows for entry in entries)
    note = f"For {format_count(count, 'image')} of another size, the nearest measured rank is shown."
    return note if count else ""
