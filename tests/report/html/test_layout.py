import pytest

from imgsvd.report.html.overview import build_overview_entry, render_overview_page
from imgsvd.report.html.page import render_image_page

SMALL_TARGETS_SCRIPT = """elements => elements.filter((element) => {
    const { width, height } = element.getBoundingClientRect();
    return Math.min(width, height) < 44;
}).map((element) => element.outerHTML)"""


@pytest.fixture(scope="module")
def inputs(make_report_inputs, thumbnail):
    return make_report_inputs(thumbnail, "a  b.png", ranks=[5, 20, 60])


@pytest.fixture(scope="module")
def page(inputs):
    return render_image_page(*inputs, {})


def test_slider_stays_wide_at_every_viewport_width(open_page, page):
    tab = open_page(page)
    for width in (320, 720, 721, 800, 960, 1320, 1321, 1920):
        tab.set_viewport_size({"width": width, "height": 700})
        assert tab.locator("#rank").bounding_box()["width"] >= min(width / 2, 450)
        assert tab.evaluate("document.documentElement.scrollWidth") == width


def test_dragging_reaches_ranks_next_to_tick(open_page, page):
    tab = open_page(page)
    tab.set_viewport_size({"width": 390, "height": 700})
    tick, track = tab.locator(".tick").nth(1).bounding_box(), tab.locator("#rank").bounding_box()
    tab.mouse.move(tick["x"], track["y"] + track["height"] / 2)
    tab.mouse.down()
    titles = []
    for offset in (-1, 0, 1):
        tab.mouse.move(tick["x"] + offset * (track["width"] - 16) / 59, track["y"] + track["height"] / 2)
        titles.append(tab.text_content("#title"))
    tab.mouse.up()
    assert titles == ["Rank 19", "Rank 20", "Rank 21"]


def test_buttons_step_rank_and_stop_at_ends(open_page, page):
    tab = open_page(page)
    for start, button, expected in [(2, "#decrement", "Rank 1"), (59, "#increment", "Rank 60")]:
        tab.fill("#rank", str(start))
        tab.click(button)
        assert (tab.text_content("#title"), tab.get_attribute(button, "aria-disabled")) == (expected, "true")
        tab.keyboard.press("Enter")
        assert tab.text_content("#title") == expected


def test_touch_targets_are_at_least_44_px_and_names_keep_spaces(open_page, page, inputs):
    overview = render_overview_page("a  b.png", [build_overview_entry(*inputs)] * 2, [("c  d", "e")], {})
    for html, link in [(page, None), (overview, None), (overview, "td.file a:visible")]:
        tab = open_page(html)
        tab.set_viewport_size({"width": 390, "height": 700})
        if link:
            tab.locator(link).first.click()
        targets = tab.locator(":is(a, button, select, #rank, label:has(input)):visible")
        assert targets.evaluate_all(SMALL_TARGETS_SCRIPT) == []
        assert set(tab.locator(":is(h1, u):visible").all_inner_texts()) == {"a  b.png"}
        assert set(tab.locator("li:visible").all_inner_texts()) <= {"c  d: e"}
