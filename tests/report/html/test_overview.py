import numpy as np
import pytest

from imgsvd.report.html.overview import build_overview_entry, render_overview_page

MARKUP = "<img src=x onerror=alert(1)>\"'</script>&.png"
PLACEHOLDER_PLOTS = dict.fromkeys(["bounds", "sizes"], "data:,")  # real plots would dominate the test time


@pytest.fixture(scope="module")
def entries(make_report_inputs, thumbnail):
    """Overview entries for images of different sizes, whose default ranks differ."""
    images = {"b10.png": thumbnail // 8, MARKUP: thumbnail[:30], "b9.png": np.zeros((9, 9), np.uint8)}
    return [
        build_overview_entry(*make_report_inputs(pixels, name, compare=True))
        for name, pixels in images.items()
    ]


def read_column(tab, name):
    cells = tab.locator("main table").first.locator(f"td.{name}:visible")
    return [cell.get_attribute("data-value") for cell in cells.all()]


def test_overview_sorts_by_value_and_escapes_names(open_page, entries):
    tab = open_page(render_overview_page(MARKUP, entries, [(MARKUP, MARKUP)], PLACEHOLDER_PLOTS))
    assert tab.text_content("h1") == MARKUP
    assert tab.text_content("li") == f"{MARKUP}: {MARKUP}"
    assert read_column(tab, "file") == [entry.name for entry in entries]
    tab.click("th.psnr")
    assert read_column(tab, "file") == [MARKUP, "b10.png", "b9.png"]
    tab.click("th.psnr")
    assert read_column(tab, "file") == ["b9.png", "b10.png", MARKUP]
    tab.select_option("#rule", "")
    tab.click("th.file")
    assert read_column(tab, "file")[::7] == [MARKUP, "b9.png", "b10.png"]


def test_overview_shows_nearest_rank_for_every_image(open_page, entries):
    tab = open_page(render_overview_page("", entries, [], PLACEHOLDER_PLOTS))
    tab.select_option("#rule", "rank 20")
    assert read_column(tab, "rank") == ["20", "10", "7"]
    assert "2 images" in tab.text_content("#note")
    tab.select_option("#rule", "rank 2")
    assert (read_column(tab, "rank"), tab.text_content("#note")) == (["2"] * 3, "")


def test_overview_opens_and_closes_details_by_keyboard(open_page, entries):
    tab = open_page(render_overview_page("", entries, [], PLACEHOLDER_PLOTS))
    tab.locator("td.file a:visible").nth(1).press("Enter")
    assert tab.locator("h1:visible").all_text_contents() == [MARKUP]
    assert tab.locator(".tiles figure:visible").count() == 8
    assert tab.locator("td.spectral_bound:visible").count() == 7
    tab.locator("nav a:visible").first.press("Enter")
    assert tab.locator("main").is_visible()


def test_overview_with_long_names_fits_screen_and_print(
    open_page, make_report_inputs, thumbnail, print_to_pdf
):
    entries = [
        build_overview_entry(
            *make_report_inputs(pixels, "subdir/" * 9 + "long" * 20, compare=True, ranks=[2])
        )
        for pixels in (thumbnail, thumbnail * 1.2345e-20)
    ]
    tab = open_page(render_overview_page("long" * 50, entries, [], PLACEHOLDER_PLOTS))
    assert tab.locator(".scroll:visible").evaluate_all(
        "all => all.every((e) => e.scrollWidth <= e.clientWidth)"
    )
    tab.set_viewport_size({"width": 390, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") == 390
    assert len(print_to_pdf(tab)[0].images) >= 2


def test_previous_and_next_follow_sort_order(open_page, entries):
    tab = open_page(render_overview_page("", entries, [], PLACEHOLDER_PLOTS))
    tab.click("th.psnr")
    names = read_column(tab, "file")
    assert names != [entry.name for entry in entries]
    tab.locator("td.file a:visible").first.click()
    for relation, expected_names in [("next", names[1:]), ("prev", names[-2::-1])]:
        for name in expected_names:
            tab.click(f"[rel={relation}]:visible")
            assert tab.locator("h1:visible").text_content() == name
        assert tab.locator(f"[rel={relation}]:visible").count() == 0


def test_tiny_image_does_not_lower_initial_rank(open_page, entries, make_report_inputs):
    tiny = build_overview_entry(*make_report_inputs(np.zeros((1, 1), np.uint8), compare=True))
    tab = open_page(render_overview_page("", [*entries[:2], tiny], [], PLACEHOLDER_PLOTS))
    assert read_column(tab, "rank") == ["10", "10", "1"]
