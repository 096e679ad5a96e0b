import base64
import io
import re

import numpy as np
import pytest
from PIL import Image, ImageCms

from imgsvd import Picture, decompose, encode, measure, read
from imgsvd.image.display import render_frame
from imgsvd.plotting.plots import render_image_plots
from imgsvd.report.html import positions, slider
from imgsvd.report.html.page import PLOT_CAPTIONS, render_image_page
from imgsvd.report.labels import find_highest_contrast_frame
from imgsvd.report.measure import select_total_rows
from imgsvd.report.text import format_bytes


def render_with_plots(source, sweep, rows):
    return render_image_page(source, sweep, rows, render_image_plots(sweep, rows))


def render_without_plots(source, sweep, rows):
    """Render the page with empty placeholders for the plots, which would dominate the test time."""
    return render_image_page(source, sweep, rows, dict.fromkeys(PLOT_CAPTIONS, "data:,"))


def read_canvas(tab, name):
    url = tab.evaluate("name => document.getElementById(name).toDataURL()", name)
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).convert("RGBA"), int)


def collect_readouts(tab):
    """Return the title, PSNR and size that `tab` displays at each slider position."""
    return tab.evaluate("""() => Array.from({ length: rank.max }, (_, index) => {
        rank.value = index + 1;
        rank.dispatchEvent(new Event("input"));
        return ["title", "psnr", "size"].map((id) => document.getElementById(id).textContent);
    })""")


def assert_same_pixels(actual, step, stride=1, frame=0):
    expected = Image.fromarray(render_frame(step.to_picture(), step.source, frame)).convert("RGBA")
    expected = np.asarray(expected)[::stride, ::stride]
    np.testing.assert_array_equal(actual[..., 3], expected[..., 3])
    difference = np.abs(actual - expected)[expected[..., 3] == 255]
    assert difference.max() <= 1
    assert difference.mean() < 0.05


def test_slider_reconstruction_matches_library_pixels(open_page, make_report_inputs, picture_variant):
    source, sweep, rows = make_report_inputs(picture_variant, ranks=[5, 30], center=picture_variant.is_stack)
    tab = open_page(render_without_plots(source, sweep, rows))
    for rank in (1, 30, 7):
        tab.fill("#rank", str(rank))
        assert tab.text_content("#title") == f"Rank {rank}"
        step = sweep.decomposition.truncate(rank=rank)
        assert_same_pixels(
            read_canvas(tab, "reconstruction"), step, frame=find_highest_contrast_frame(picture_variant)
        )


def test_residual_decreases_to_zero_at_full_rank(open_page, make_report_inputs, thumbnail):
    tab = open_page(render_without_plots(*make_report_inputs(thumbnail, ranks=[60])))
    brightness = []
    for rank in (1, 10, 60):
        tab.fill("#rank", str(rank))
        brightness.append(read_canvas(tab, "residual")[..., :3].mean())
    assert brightness[0] > brightness[1] > 2 > brightness[2]
    assert tab.text_content("#psnr") == "exact"
    assert "RMS error, in 8-bit levels" in tab.inner_text("#viewer")


def test_slider_shows_psnr_and_exact_or_marked_size_at_every_position(
    open_page, make_report_inputs, thumbnail
):
    source, sweep, rows = make_report_inputs(thumbnail, ranks=[16])
    readouts = collect_readouts(open_page(render_without_plots(source, sweep, rows)))
    for (_, psnr, size), row in zip(
        readouts, select_total_rows(measure(sweep.decomposition, ranks=range(1, 17))), strict=True
    ):
        assert float(psnr.removesuffix(" dB")) == pytest.approx(row.psnr, abs=0.006)
        if size.startswith("≈"):
            number, unit = size[1:].split()
            assert float(number) * {"B": 1, "kB": 1000}[unit] == pytest.approx(row.isvd_bytes, rel=0.05)
        else:
            assert size == format_bytes(len(encode(sweep.decomposition.truncate(rank=row.rank))))
    assert [size.startswith("≈") for *_, size in readouts] == [True] * 15 + [False]


def test_slider_marks_estimated_psnr(open_page, make_report_inputs, photo, monkeypatch):
    monkeypatch.setattr(positions, "MAX_EXACT_WORK", 0)
    monkeypatch.setattr(positions, "LATTICE_WORK", 1e5)
    readouts = collect_readouts(open_page(render_without_plots(*make_report_inputs(photo, ranks=[3]))))
    assert [psnr.startswith("≈") for _, psnr, _ in readouts] == [True, True, False]


def test_slider_has_position_for_energy_row(open_page, make_report_inputs, thumbnail):
    source, sweep, rows = make_report_inputs(thumbnail, energies=[0.995, 0.999])
    tab = open_page(render_without_plots(source, sweep, rows))
    titles = [title for title, *_ in collect_readouts(tab)]
    tab.click("tr.total-row td.psnr")
    assert tab.text_content("#title") == "Ranks {}, {}, {}".format(*sweep.steps[0].ranks)
    assert titles.index(tab.text_content("#title")) + 1 == int(tab.input_value("#rank"))
    assert_same_pixels(read_canvas(tab, "reconstruction"), sweep.steps[0])
    assert tab.text_content("#psnr") == f"{select_total_rows(rows)[0].psnr:.2f} dB"
    assert tab.locator("tbody tr:visible").count() == 2 * 2
    tab.check(".show-channels")
    assert tab.locator("tbody tr:visible").count() == 2 * 8


def test_table_rows_move_slider_by_keyboard(open_page, make_report_inputs, thumbnail):
    tab = open_page(render_without_plots(*make_report_inputs(thumbnail, ranks=[3, 9, 20])))
    for _ in range(30):
        tab.keyboard.press("Tab")
        if tab.evaluate("document.activeElement.closest('tbody tr') !== null"):
            break
    tab.keyboard.press("Enter")
    assert tab.text_content("#title") == "Rank 3"


def test_page_subsamples_large_image_and_notes_stride(open_page, make_report_inputs, thumbnail, monkeypatch):
    monkeypatch.setattr(slider, "MAX_PIXEL_COUNT", 1000)
    source, sweep, rows = make_report_inputs(thumbnail, ranks=[9])
    tab = open_page(render_without_plots(source, sweep, rows))
    assert_same_pixels(read_canvas(tab, "reconstruction"), sweep.decomposition, stride=3)
    assert "one pixel of each 3 × 3" in tab.text_content(".notes")


def test_page_opens_stack_at_nonblank_frame_and_offers_others(open_page, make_report_inputs, thumbnail):
    gray = thumbnail[..., 0].astype(np.uint16)
    stack = Picture(np.stack([0 * gray, 1000 + 9 * gray, 3 * gray[::-1]]), axes="ZYX")
    tab = open_page(render_without_plots(*make_report_inputs(stack, ranks=[9])))
    assert tab.input_value("#selection") == "slice 1"
    assert (
        tab.text_content("#range")
        == f"Shown from {stack.pixels[1].min():,} (black) to {stack.pixels.max():,} (white)"
    )
    tab.select_option("#selection", "slice 2")
    tab.wait_for_function("white => range.textContent.includes(white)", arg=f"to {3 * gray.max()} (white)")
    assert_same_pixels(read_canvas(tab, "reconstruction"), decompose(stack, rank=9), frame=2)


@pytest.mark.parametrize("name", ["rgb16_linear_rec2020.png", "p3_color_bars.png"])
def test_page_applies_icc_profile_to_original_and_reconstruction(
    open_page, make_report_inputs, thumbnail, data, name
):
    profile = read(data / "formats" / "icc" / name).icc_profile
    tab = open_page(
        render_without_plots(*make_report_inputs(Picture(thumbnail, icc_profile=profile), ranks=[60]))
    )
    srgb = ImageCms.profileToProfile(
        Image.fromarray(thumbnail), io.BytesIO(profile), ImageCms.createProfile("sRGB")
    )
    assert np.abs(np.asarray(srgb, int) - thumbnail).mean() > 2
    for canvas_id in ("original", "reconstruction"):
        assert np.abs(read_canvas(tab, canvas_id)[..., :3] - np.asarray(srgb)).mean() < 0.6


@pytest.mark.parametrize("rotation_count", [0, 1])
def test_phone_layout_keeps_slider_and_image_visible_without_shifting(
    open_page, make_report_inputs, thumbnail, rotation_count
):
    tab = open_page(
        render_without_plots(
            *make_report_inputs(np.rot90(thumbnail, rotation_count), energies=[0.99, 0.99999])
        )
    )
    tab.set_viewport_size({"width": 390, "height": 700})
    layouts = []
    for position in ("1", "12", tab.get_attribute("#rank", "max")):
        tab.fill("#rank", position)
        layouts.append(
            [tab.locator(name).bounding_box() for name in ("#title", "#rank", "#readout", "#reconstruction")]
        )
    assert layouts[0] == layouts[1] == layouts[2]
    assert all(box["y"] >= 0 and box["y"] + box["height"] <= 700 for box in layouts[0])
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


def test_page_follows_color_scheme_except_in_print(open_page, make_report_inputs, thumbnail):
    tab = open_page(render_without_plots(*make_report_inputs(thumbnail, ranks=[2])))

    def get_background_level(**media):
        tab.emulate_media(**media)
        return int(re.search(r"\d+", tab.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert get_background_level(color_scheme="light") == 255
    assert get_background_level(color_scheme="dark") < 40
    assert get_background_level(color_scheme="dark", media="print") == 255


def test_printed_page_contains_all_columns_and_images(open_page, make_report_inputs, thumbnail, print_to_pdf):
    tab = open_page(render_without_plots(*make_report_inputs(thumbnail, compare=True, ranks=[2, 20])))
    tab.check(".show-channels")
    assert tab.locator("th.jpeg_bytes").is_visible()
    assert len(print_to_pdf(tab)[0].images) >= 3


def test_page_embeds_plots_and_omits_markup_paths_and_exif(make_report_inputs, thumbnail):
    picture = Picture(
        thumbnail[..., :2], exif=b"Exif\0\0private", axes="YXC", channel_names=["</script>", "<b>"]
    )
    page = render_with_plots(
        *make_report_inputs(picture, "<img src=x onerror=alert(1)>.png", ranks=[2, 9])
    ).decode()
    images = [base64.b64decode(text) for text in re.findall(r'base64,([^"]+)"', page)]
    assert len(images) == 2 + 3
    assert not any(re.search(rb"private|<img src=x|<b>", part) for part in [page.encode(), *images])
    assert page.count("</script>") == page.count("<script")
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_page_of_most_detailed_kodak_image_is_under_3_mb_at_full_rank(make_report_inputs, data):
    assert (
        len(render_with_plots(*make_report_inputs(read(data / "kodak" / "kodim13.png"), ranks=[20, 512])))
        < 3e6
    )


def test_residual_is_independent_of_nonzero_alpha(open_page, make_report_inputs, thumbnail):
    alpha = np.broadcast_to(np.arange(thumbnail.shape[1], dtype=np.uint8), thumbnail.shape[:2])
    opaque, translucent = (
        read_canvas(open_page(render_without_plots(*make_report_inputs(pixels, ranks=[9]))), "residual")
        for pixels in (thumbnail, np.dstack([thumbnail, alpha]))
    )
    np.testing.assert_array_equal(translucent[:, 1:], opaque[:, 1:])
    assert not translucent[:, 0, 3].any()


@pytest.mark.parametrize("center", [False, True])
def test_default_slider_ends_at_40_db_beyond_table_ranks(open_page, make_report_inputs, thumbnail, center):
    source, sweep, rows = make_report_inputs(thumbnail[..., 1], center=center)
    tab = open_page(render_without_plots(source, sweep, rows))
    psnrs = [float(psnr.removesuffix(" dB")) for _, psnr, _ in collect_readouts(tab)]
    assert psnrs[-2] < 40 <= psnrs[-1]
    assert rows[-1].rank == 20 < len(psnrs)
    assert tab.text_content("tbody tr:last-child td.rank") == "20"
    assert "stops" not in tab.text_content(".notes")
    assert_same_pixels(
        read_canvas(tab, "reconstruction"), decompose(source.picture, rank=len(psnrs), center=center)
    )


def test_default_slider_limit_counts_subsampled_factors(make_report_inputs, monkeypatch):
    monkeypatch.setattr(slider, "MAX_PIXEL_COUNT", 30 * 30)
    monkeypatch.setattr(slider, "MAX_FACTOR_COUNT", 45 * 2 * 30)
    noise = np.random.default_rng(0).integers(0, 256, (60, 60), np.uint8)
    assert b"stops at rank 45" in render_without_plots(*make_report_inputs(noise))


def test_default_slider_notes_size_limit(make_report_inputs, monkeypatch):
    monkeypatch.setattr(slider, "MAX_FACTOR_COUNT", 41 * 2 * 60)
    noise = np.random.default_rng(0).integers(0, 256, (60, 60), np.uint8)
    assert b"stops at rank 41" in render_without_plots(*make_report_inputs(noise))


def test_default_slider_reaches_40_db_for_every_dtype_and_layout(make_report_inputs, picture_variant):
    _, sweep, rows = make_report_inputs(picture_variant)
    rank_slider = slider.build_slider(sweep, select_total_rows(rows))
    assert measure(picture_variant, ranks=[rank_slider.position_count])[-1].psnr >= 40
    assert not any("stops" in note for note in rank_slider.notes)
