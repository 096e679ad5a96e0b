import io
import itertools
import pickle
import re

import matplotlib.style
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from imgsvd import ImgsvdError, Picture, contact_sheet, decode, decompose, encode, measure, plot_layers, read
from imgsvd.plotting.style import render_figure
from imgsvd.report.labels import format_ranks
from imgsvd.report.text import format_bytes, format_number, format_percentage

pytestmark = pytest.mark.filterwarnings("error")  # a missing glyph is a warning


def list_labels(figure):
    """Return the visible texts. `findobj` is slow, because it creates the ticks of hidden axes."""
    texts = [*figure.texts]
    for ax in figure.axes:
        texts += [ax.title, *ax.texts, *(ax.get_xticklabels() if ax.xaxis.get_visible() else ())]
    return [text for text in texts if text.get_visible() and text.get_text()]


def join_labels(figure):
    return " | ".join(text.get_text() for text in list_labels(figure))


def list_panels(figure):
    return [ax.images[0] for ax in figure.axes if ax.images]


def assert_no_overlap(figure):
    renderer = FigureCanvasAgg(figure).get_renderer()  # the layout is fixed, so nothing needs to be drawn
    boxes = [text.get_window_extent(renderer) for text in list_labels(figure)] + [
        ax.bbox.padded(-0.5) for ax in figure.axes
    ]
    assert all(figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1) for box in boxes)
    assert not [pair for pair in itertools.combinations(boxes, 2) if pair[0].overlaps(pair[1])]


def test_contact_sheet_labels_match_measurements(picture_variant):
    figure = contact_sheet(picture_variant, ranks=[3], residuals=True)
    total_row = measure(picture_variant, ranks=[3])[-1]
    for label in (
        "rank 3",
        format_percentage(total_row.energy),
        f"{total_row.psnr:.1f} dB",
        format_bytes(total_row.isvd_bytes),
        f"max error {format_number(total_row.max_error)}",
    ):
        assert label in join_labels(figure)
    assert (
        ("RMSE" in join_labels(figure))
        == ("peak" in join_labels(figure))
        == (picture_variant.pixels.itemsize > 1)
    )
    assert all(np.ptp(panel.get_array()) > 128 for panel in list_panels(figure)[:2])
    assert_no_overlap(figure)


def test_contact_sheet_png_contains_exact_pixels(photo):
    figure = contact_sheet(photo, ranks=[10])
    sheet = np.asarray(Image.open(io.BytesIO(render_figure(figure, ".png"))).convert("RGB"))
    for ax, expected in zip(figure.axes, [photo, decompose(photo, rank=10).to_picture().pixels], strict=True):
        left, bottom, right, top = np.rint(ax.bbox.extents).astype(int)
        np.testing.assert_array_equal(sheet[-top:-bottom, left:right], expected)


@pytest.mark.parametrize("shape", [(1, 1), (300, 2), (20, 900), (400, 90)])
def test_contact_sheet_labels_do_not_overlap_for_any_shape(shape, rng):
    pixels = rng.normal(size=(*shape, 3)) * 1.234e-20
    assert_no_overlap(
        contact_sheet(pixels, energies=[0.5, 0.999999], residuals=True, zoom=(0, 0), center=True)
    )


def test_contact_sheet_ignores_matplotlib_style(thumbnail):
    expected = render_figure(contact_sheet(thumbnail, ranks=[2]), ".png")
    style = {"font.size": 30, "figure.autolayout": True, "image.origin": "lower", "savefig.bbox": "tight"}
    with matplotlib.style.context(["dark_background", style]):
        assert render_figure(contact_sheet(thumbnail, ranks=[2]), ".png") == expected


def test_contact_sheet_lists_channel_ranks_for_energy(thumbnail):
    ranks = decompose(thumbnail, energy=0.999).ranks
    assert len(set(ranks)) > 1
    text = join_labels(contact_sheet(thumbnail, energies=[0.999]))
    assert "energy ≥ 99.9%" in text
    assert "ranks {}, {}, {}".format(*ranks) in text


def test_contact_sheet_notes_clamped_rank(thumbnail):
    text = join_labels(contact_sheet(thumbnail, ranks=[500]))
    assert all(part in text for part in ("rank 60 (full)", "exact", "lowered"))


def test_contact_sheet_residuals_match_errors_and_use_one_scale(thumbnail):
    residuals = list_panels(
        contact_sheet({"a": thumbnail, "b": thumbnail // 4}, ranks=[2, 20], residuals=True)
    )
    residuals = [panel for panel in residuals if panel.get_array().ndim == 2]
    assert {panel.get_clim() for panel in residuals} == {
        (0, max(panel.get_array().max() for panel in residuals))
    }
    errors = [row.rmse for row in measure(thumbnail, ranks=[2, 20]) if row.channel == "all"]
    assert [np.sqrt(np.mean(panel.get_array() ** 2)) for panel in residuals[:2]] == pytest.approx(
        errors, rel=1e-4
    )


def test_contact_sheet_downscaled_residual_preserves_magnitude(rng):
    noise = rng.integers(0, 256, (900, 1200), np.uint8)
    assert list_panels(contact_sheet(noise, ranks=[1], residuals=True))[
        -1
    ].get_array().mean() == pytest.approx(74, rel=0.05)


def test_contact_sheet_zoom_shows_exact_pixels_around_point(photo):
    crop = list_panels(contact_sheet(photo, ranks=[5], zoom=(200, 100)))[3].get_array()
    region = decompose(photo, rank=5).to_picture().pixels[50:150, 125:276]
    np.testing.assert_array_equal(crop, region.repeat(3, 0).repeat(3, 1)[:300, :451])


@pytest.mark.parametrize("zoom", [(91, 0), (0, -1), (1.5, 2), (1, 2, 3), 5, "12"])
def test_contact_sheet_rejects_invalid_zoom_before_solving(thumbnail, zoom, solves):
    with pytest.raises(ImgsvdError, match="its center is 45,30"):
        contact_sheet(thumbnail, zoom=zoom)
    assert not solves


def test_contact_sheet_shows_transparency_as_checkerboard(thumbnail):
    transparent = np.dstack([thumbnail, np.zeros_like(thumbnail[..., 0])])
    assert np.unique(list_panels(contact_sheet(transparent, ranks=[1]))[1].get_array()).tolist() == [204, 240]


def test_contact_sheet_shows_names_literally_with_one_row_per_image(thumbnail):
    names = [r"$x$ $\nope$.png", "long" * 99 + ".png", "Привет 猫 \U0010fffd\n.png"]
    figure = contact_sheet(
        dict(zip(names, [thumbnail, thumbnail[:, :20], thumbnail[:9]], strict=True)), ranks=[2, 4]
    )
    assert names[0] in join_labels(figure)
    assert re.search(r"longl\w*…\w*long\.png", join_labels(figure))
    assert re.search(r"Привет (猫|\\u732b) .*\\n\.png", join_labels(figure))
    assert len({round(ax.bbox.y1) for ax in figure.axes}) == 3
    assert_no_overlap(figure)


@pytest.mark.parametrize("extension", [".png", ".pdf", ".svg"])
def test_render_figure_is_reproducible_and_omits_metadata(thumbnail, extension):
    picture = Picture(thumbnail, exif=b"Exif\0\0secret location")
    first, second = (
        render_figure(contact_sheet(picture, ranks=[2], footer=False), extension) for _ in range(2)
    )
    assert first == second
    assert not re.search(rb"secret|Matplotlib|CreationDate|/Type3", first)


def test_contact_sheet_converts_icc_profile_to_srgb(data):
    profile = read(data / "formats" / "icc" / "rgb16_linear_rec2020.png").icc_profile
    linear_gray = np.full((8, 8, 3), 128, np.uint8)
    for icc_profile, level in [(profile, 188), (b"damaged", 128)]:
        tile = list_panels(contact_sheet(Picture(linear_gray, icc_profile=icc_profile), ranks=[1]))[
            0
        ].get_array()
        np.testing.assert_allclose(tile, level, atol=1)


@pytest.mark.parametrize(
    ("name", "keyword", "value", "title"),
    [
        ("qualities", "quality", 70, "quality 70"),
        ("psnrs", "psnr", 33, "PSNR ≥ 33 dB"),
        ("sizes", "size", 9000, "size ≤ 9.00 kB"),
    ],
)
def test_contact_sheet_target_tile_matches_encode(photo, name, keyword, value, title):
    figure = contact_sheet(photo, zoom=(9, 9), residuals=True, **{name: [value]})
    data = encode(photo, **{keyword: value})
    np.testing.assert_array_equal(list_panels(figure)[2].get_array(), decode(data).pixels)
    assert all(part in join_labels(figure) for part in (title, format_bytes(len(data))))
    assert len(list_panels(figure)) == 5
    assert_no_overlap(figure)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": [2], "psnrs": [30]}, "got both"),
        ({"qualities": 85}, "must be a list"),
        ({"qualities": [50, 101]}, "101"),
        ({"sizes": [900], "center": True}, "center requires ranks"),
        ({"frame": 1}, "from 0 to 0"),
        ({"columns": 0}, "columns must be"),
        ({"figsize": (4, -1)}, "figsize must be"),
        ({"figsize": 4}, "figsize must be"),
        ({"qualities": [50], "methods": {"copy": np.copy}}, "methods requires ranks"),
        ({"reconstructions": [np.zeros((2, 2))]}, "must map labels"),
        ({"reconstructions": {"mine": np.zeros((2, 2))}}, r"'mine' must have the image's shape \(60, 91, 3"),
        ({"reconstructions": {"mine": np.full((60, 91, 3), np.nan)}}, "'mine' must be finite"),
    ],
)
def test_contact_sheet_rejects_invalid_options(thumbnail, options, message):
    with pytest.raises(ImgsvdError, match=message):
        contact_sheet(thumbnail, **options)


def test_contact_sheet_reuses_decomposition_up_to_its_rank(thumbnail, solves):
    factors = decompose(thumbnail, rank=6)
    solves.clear()
    assert re.findall(r"rank (\d+)", join_labels(contact_sheet(factors)))[-1] == "6"
    assert not solves


def test_contact_sheet_applies_numbers_title_and_footer_options(thumbnail):
    image = {"cat.png": thumbnail[..., 0].astype(float)}
    assert "760 numbers (13.9%)" in join_labels(contact_sheet(image, ranks=[5], numbers=True))
    figure = contact_sheet(image, ranks=[5], title=False, footer=False)
    assert not figure.texts
    assert_no_overlap(figure)


def test_contact_sheet_labels_floats_exact_at_matrix_rank(rng):
    text = join_labels(contact_sheet(rng.normal(size=(7, 2)) @ rng.normal(size=(2, 5)), ranks=[2, 5]))
    assert text.count("exact") == 2
    assert " dB" not in text


def test_contact_sheet_selects_and_names_nonblank_frame(thumbnail):
    frames = np.zeros((2, 3, 60, 91), np.uint16)
    frames[1, 0] = thumbnail[..., 0]
    stack = Picture(frames, axes="TZYX")
    figure = contact_sheet(stack, ranks=[2])
    assert np.ptp(list_panels(figure)[0].get_array()) == 255
    assert f"frame 1, slice 0, from {frames[1, 0].min()} (black) to {frames.max()} (white)" in join_labels(
        figure
    ).replace(" | ", " ")
    assert np.ptp(list_panels(contact_sheet(stack, ranks=[2], frame=0))[0].get_array()) == 0


@pytest.mark.parametrize("missing_value", [np.nan, -3.4e38])
def test_contact_sheet_masks_missing_samples_and_excludes_them_from_scales(thumbnail, missing_value):
    pixels = thumbnail[..., 0].astype(np.float32)
    pixels[:20, :30] = missing_value
    figure = contact_sheet(Picture(pixels, nodata=-3.4e38), ranks=[8], residuals=True)
    original, reconstruction, residual = (panel.get_array() for panel in list_panels(figure))
    assert np.unique(reconstruction[:100, :100]).tolist() == [204, 240]
    assert np.abs(original.astype(int) - reconstruction).mean() < 20
    assert residual.mask[:100, :100].all()
    assert 0 < residual.max() < 255


def test_plot_layers_draws_terms_below_partial_sums(rng):
    matrix = rng.normal(size=(7, 5))
    u, s, vt = np.linalg.svd(matrix)
    figure = plot_layers(matrix, ranks=[3])
    for index, panel in enumerate(list_panels(figure)[2::2]):
        term, step = np.outer(u[:, index], vt[index]), panel.get_array().shape[0] // 7
        np.testing.assert_allclose(panel.get_array()[::step, ::step], term / np.abs(term).max(), atol=1e-5)
    assert len(list_panels(figure)) == 7
    assert f"σ₂u₂v₂ᵀ, σ₂ = {s[1]:.4g}" in join_labels(figure)
    assert_no_overlap(figure)


def test_plot_layers_draws_zero_term_above_matrix_rank():
    figure = plot_layers(np.outer([1.0, 2, 3], [0.1, 0.7, 0.3]), ranks=[2])
    assert not list_panels(figure)[-1].get_array().any()
    assert "σ₂ = 0 " in join_labels(figure)


def test_plot_layers_draws_default_layers_of_color_stack_in_one_row(thumbnail):
    figure = plot_layers(Picture(np.stack([0 * thumbnail, thumbnail]), is_stack=True))
    assert np.ptp(list_panels(figure)[-1].get_array()) > 200
    assert re.findall(r"rank (\d+)", join_labels(figure)) == ["1", "2", "3", "4"]
    assert len({round(panel.axes.bbox.y1) for panel in list_panels(figure)}) == 2


def test_contact_sheet_is_picklable(thumbnail):
    figure = contact_sheet(thumbnail, ranks=[2], residuals=True, zoom=(5, 5))
    assert pickle.loads(pickle.dumps(figure))._repr_png_() == figure._repr_png_()


@pytest.mark.parametrize(
    "matrix", [[[1, 2], [3, 4], [5, 7]], [[60000, 60001], [60001, 60002]], np.diag([1, 1e-13])]
)
def test_contact_sheet_does_not_label_residual_exact(matrix):
    text = join_labels(contact_sheet(np.array(matrix), ranks=[1]))
    assert "exact" not in text
    assert "100%" not in text


@pytest.mark.parametrize("center", [False, True])
def test_contact_sheet_labels_large_low_rank_matrix_exact(rng, center):
    matrix = rng.integers(0, 9, (200, 3)) @ rng.integers(0, 9, (3, 300))
    assert "100% energy · exact" in join_labels(
        contact_sheet(matrix.astype(np.uint8), ranks=[3], center=center)
    )


def test_contact_sheet_rounds_energy_down_but_not_below_request():
    matrix = np.diag(np.sqrt([0.89996, 0.10004]))
    assert "89.9% energy" in join_labels(contact_sheet(matrix, ranks=[1]))
    assert "89.996% energy" in join_labels(contact_sheet(matrix, energies=[0.89995]))


def test_contact_sheet_notes_file_whose_quality_differs_from_tile(rng):
    matrix = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 40))
    assert not np.allclose(decode(encode(matrix, rank=2)).pixels, matrix, rtol=1e-9, atol=0)
    assert "B, lossy" in join_labels(contact_sheet(matrix, ranks=[2]))
    diagram = 255 * np.eye(40, dtype=np.uint8)[rng.integers(0, 40, 40)]
    np.testing.assert_array_equal(decode(encode(diagram, rank=20)).pixels, diagram)
    assert "B, lossless" in join_labels(contact_sheet(diagram, ranks=[20]))


def test_contact_sheet_shows_methods_and_reconstructions(thumbnail):
    methods, darker = {"half": lambda matrix, _: matrix / 2}, thumbnail * 0.9
    figure = contact_sheet(
        thumbnail, ranks=[2, 4], methods=methods, reconstructions={"$dark$": darker}, residuals=True
    )
    titles = [ax.get_title() for ax in figure.axes if ax.images and ax.get_title()]
    assert titles == ["original", "rank 2", "half", "rank 4", "half", "$dark$"]
    row = measure(thumbnail, ranks=[4], methods=methods)[-1]
    darker_psnr = 20 * np.log10(255 / np.sqrt(np.mean((thumbnail - darker) ** 2)))
    for label in (
        f"{row.frobenius_error / row.frobenius_bound:.4f} × bound",
        f"{row.psnr:.1f} dB",
        f"{darker_psnr:.1f} dB",
    ):
        assert label in join_labels(figure)
    assert_no_overlap(figure)


def test_contact_sheet_accepts_original_as_its_reconstruction(picture_variant):
    assert "exact" in join_labels(
        contact_sheet(picture_variant, ranks=[1], reconstructions={"copy": picture_variant})
    )


@pytest.mark.parametrize(("figsize", "columns"), [((13.33, 7.5), None), ((3.5, 4), None), ((7, 2), 4)])
def test_contact_sheet_fits_figsize_with_legible_labels(thumbnail, figsize, columns):
    figure = contact_sheet(thumbnail, ranks=[2, 5, 9], figsize=figsize, columns=columns)
    assert tuple(figure.get_size_inches()) == figsize
    assert_no_overlap(figure)
    assert min(text.get_fontsize() for text in list_labels(figure)) >= 5.5
    for panel in list_panels(figure):
        assert panel.axes.bbox.size == pytest.approx(panel.get_shape()[1::-1])


def test_contact_sheet_wraps_at_columns(thumbnail):
    figure = contact_sheet(thumbnail, ranks=[2, 5, 9], columns=3)
    assert len({round(ax.bbox.x0) for ax in figure.axes}) == 3


def test_contact_sheet_resize_preserves_aspect_ratio_and_is_reversible(thumbnail):
    figure = contact_sheet(thumbnail, ranks=[2, 5], residuals=True)
    size, bounds = figure.get_size_inches(), figure.axes[1].bbox.bounds
    figure.set_size_inches(4, 9)
    assert_no_overlap(figure)
    assert all(
        panel.axes.bbox.width / panel.axes.bbox.height == pytest.approx(91 / 60)
        for panel in list_panels(figure)
    )
    figure.set_size_inches(size)
    assert figure.axes[1].bbox.bounds == pytest.approx(bounds)


def test_contact_sheet_names_rank_rules(thumbnail):
    text = join_labels(contact_sheet(thumbnail, ranks=[2, "auto", (9, 3, 3)]))
    assert all(
        part in text
        for part in ("auto rank", format_ranks(decompose(thumbnail, rank="auto").ranks), "ranks 9, 3, 3")
    )
    assert "relative error ≤ 5%" in join_labels(contact_sheet(thumbnail, relative_errors=[0.05]))
    with pytest.raises(ImgsvdError, match="must be integers"):
        plot_layers(thumbnail, ranks=["auto"])


def test_plot_layers_shows_only_luma_above_chroma_ranks(thumbnail):
    figure = plot_layers(decompose(thumbnail, rank=(5, 1, 1), color_space="ycbcr"), ranks=[1, 5])
    term = list_panels(figure)[-1].get_array()
    assert np.ptp(term) > 200
    assert not np.ptp(term, axis=-1).any()
    assert "Y, Cb and Cr" in join_labels(figure)


def test_contact_sheet_draws_reconstruction_on_scale_of_original(thumbnail):
    pixels = thumbnail[..., 0] * np.float32(4)
    pixels[:9, :9] = np.nan
    reconstructions = {"integer": np.nan_to_num(pixels).astype(np.uint16), "half": pixels / 2}
    original, _, integer, half = (
        panel.get_array()
        for panel in list_panels(contact_sheet(pixels, ranks=[1], reconstructions=reconstructions))
    )
    np.testing.assert_array_equal(integer[60:], original[60:])
    assert half[60:].max() < 128
