"""Self-contained HTML reports: the page of one image, and the rendering that all pages share."""

from collections.abc import Mapping, Sequence

import jinja2

from imgsvd.lowrank.sweep import RankSweep
from imgsvd.report import columns, comparison, labels, ssim
from imgsvd.report.html.slider import build_slider
from imgsvd.report.measure import EstimatedMeasurement, Measurement, select_total_rows
from imgsvd.report.source import ImageSource
from imgsvd.report.text import escape_control_characters

PLOT_CAPTIONS = {
    "spectrum": "Singular values, and the cumulative energy at each rank.",
    "bounds": "Measured errors on the Eckart–Young bounds.",
    "sizes": f"PSNR against bytes. JPEG and the {labels.PATCH_METHOD} reach at least the PSNR of each rank.",
}


def render_image_page(
    source: ImageSource, sweep: RankSweep, rows: list[Measurement], plots: Mapping[str, str]
) -> bytes:
    """Return the page of `source`: a slider that reconstructs the image, tables of `rows`, and `plots`."""
    slider = build_slider(sweep, select_total_rows(rows))
    return render_page(
        "image.html",
        rows,
        plots,
        title=escape_control_characters(source.name),
        summary=labels.describe_source(source),
        slider=slider,
        unit=labels.get_sample_unit(source.picture),
        notes=[*labels.list_sweep_notes(sweep), *slider.notes],
        tables=columns.build_image_tables(rows),
    )


def render_page(
    template: str, rows: Sequence[Measurement], plots: Mapping[str, str], **context: object
) -> bytes:
    """Render `template` as UTF-8 HTML. `plots` maps keys of `PLOT_CAPTIONS` to the data URLs of images."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("imgsvd.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(
        plots={PLOT_CAPTIONS[kind]: url for kind, url in plots.items()},
        has_estimates=any(isinstance(row, EstimatedMeasurement) for row in rows),
        ssim_settings=ssim.SSIM_SETTINGS,
        jpeg_settings=comparison.JPEG_SETTINGS,
        **context,
    )
    return page.encode()
