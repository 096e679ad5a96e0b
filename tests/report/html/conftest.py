import io
import shutil

import pypdf
import pytest

from imgsvd import Picture
from imgsvd.lowrank.sweep import RankSweep
from imgsvd.report.measure import measure_sweep
from imgsvd.report.source import ImageSource

ROW_TEXTS_SCRIPT = """rows => rows.map((row) => [...row.querySelectorAll("td:not(.file)")]
    .filter((cell) => cell.offsetParent).map((cell) => cell.innerText).join(""))"""


@pytest.fixture(scope="session")
def make_report_inputs():
    """A function that returns the source, sweep and measurements from which a page is rendered."""

    def make_report_inputs(image, name="cat.png", compare=False, **sweep_options):
        picture = image if isinstance(image, Picture) else Picture(image)
        source, sweep = (
            ImageSource(picture, name, f"/home/private/{name}", 1234),
            RankSweep(picture, **sweep_options),
        )
        return source, sweep, measure_sweep(source, sweep, compare=compare)

    return make_report_inputs


@pytest.fixture(scope="package")
def monitored_tab(tmp_path_factory):
    """An offline browser tab, and a list of its script errors, dialogs and requests for other resources."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    allowed_prefixes = "data:", tmp_path_factory.getbasetemp().as_uri()
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        tab, errors = playwright.chromium.launch(executable_path=chromium).new_page(offline=True), []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        tab.on("request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request))
        yield tab, errors


@pytest.fixture
def open_page(monitored_tab, tmp_path):
    """A function that opens an HTML page in a laptop-sized viewport and returns the tab."""
    tab, errors = monitored_tab
    errors.clear()
    tab.set_viewport_size({"width": 1366, "height": 768})
    tab.emulate_media(media="null", color_scheme="light")

    def open_page(html):
        (tmp_path / "report.html").write_bytes(html)
        tab.goto((tmp_path / "report.html").as_uri())
        tab.wait_for_function("document.getElementById('psnr')?.textContent !== ''")
        return tab

    yield open_page
    assert not errors


@pytest.fixture(scope="session")
def print_to_pdf():
    """A function that prints a tab to A4, asserts that every table row is complete, and returns the pages."""

    def print_to_pdf(tab):
        rows = [
            "".join(text.split()) for text in tab.locator("tbody tr:visible").evaluate_all(ROW_TEXTS_SCRIPT)
        ]
        headings = " ".join(tab.locator("th:visible").all_inner_texts()).split()
        pages = pypdf.PdfReader(io.BytesIO(tab.pdf(format="A4"))).pages
        text = "".join(word for page in pages for word in page.extract_text().split())
        assert rows
        assert [part for part in rows + headings if part not in text] == []
        # The PDF also contains text outside the page, so check the layout width separately.
        tab.emulate_media(media="print")
        tab.set_viewport_size({"width": 703, "height": 1000})
        assert tab.evaluate("document.documentElement.scrollWidth") == 703
        return pages

    return print_to_pdf
