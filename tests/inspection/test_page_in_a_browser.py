"""Each kind's page as Chromium shows it."""

import shutil

import numpy as np
import pandas as pd
import pytest

import lightning_data_kit as ldk
from tests import kinds
from tests.browser import CHROMIUM, Browser

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH, as from `apt-get install chromium`"),
]

HOSTILE = """"'><img src=x onerror=alert(1)><script>alert(2)<&amp;"""
LONG = "W" * 300

MEASURE = """(() => {
  document.querySelectorAll('details').forEach(it => it.open = true);
  const all = selector => [...document.querySelectorAll(selector)], box = it => it.getBoundingClientRect();
  const cards = all('article').map(box);
  const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 1 && b.top < a.bottom - 1;
  return {
    scrolls_sideways: document.documentElement.scrollWidth > innerWidth,
    spilling: all('article').filter(it => it.scrollWidth > it.clientWidth + 1).length,
    overlapping: cards.filter((a, at) => cards.slice(at + 1).some(b => meet(a, b))).length,
    broken_images: all('img').filter(it => !it.naturalWidth || box(it).width < 40).length,
    empty_plots: all('svg').filter(it => !it.getBBox().width || box(it).width < 100 || box(it).height < 50).length,
    scripts: all('script, [onerror]').length,
  };
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    yield (own := Browser(tmp_path_factory.mktemp("profile")))
    own.close()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return kinds.write_data(tmp_path_factory.mktemp("kinds"))


@pytest.fixture
def show(browser, tmp_path):
    """Return a function that opens a DataModule's page, checks it at two widths, and returns its headings."""

    def opened(module):
        (path := tmp_path / "report.html").write_text(module.check().to_html(), "utf-8")
        browser.open(path)
        for width in (360, 1280):
            browser.resize(width)
            assert {name: count for name, count in browser.evaluate(MEASURE).items() if count} == {}, width
        asked = [event["request"]["url"] for event in browser.named("Network.requestWillBeSent")]
        assert [url for url in asked if not url.startswith("data:")] == [path.as_uri()]
        assert not browser.named("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")
        return browser.evaluate("[...document.querySelectorAll('h2')].map(it => it.innerText)")

    return opened


@pytest.mark.parametrize(
    ("kind", "headings"),
    {
        "classification": ["Examples", "Class balance", "Image sizes"],
        "detection": ["Examples", "Class balance", "Image sizes", "Boxes"],
        "segmentation": ["Examples", "Class balance", "Image sizes"],
        "tabular": ["Class balance", "Columns"],
        "text": ["Examples", "Class balance", "Lengths"],
        "language": ["Examples", "Tokens"],
        "dataset": ["Examples", "Fields"],
        "stream": ["Examples", "Fields"],
    }.items(),
)
def test_each_kind(kind, headings, data, show, browser):
    shown = show(kinds.make(kind, data, num_workers=0))
    assert [heading for heading in shown if heading in headings] == headings
    assert bool(browser.evaluate("document.images.length")) == ("Image sizes" in headings)


def test_series_parts_and_members(show):
    days = pd.date_range("2024-01-01", periods=90)
    sales = pd.DataFrame({"day": [*days, *days], "shop": ["a"] * 90 + [HOSTILE] * 90, "sold": np.sin(range(180))})
    series = ldk.TimeSeriesDataModule(sales, time="day", target="sold", series="shop", history=7, horizon=2)
    parts = ldk.DatasetDataModule([ldk.Part(kinds.Rows(30)), ldk.Part(kinds.Rows(20), name=HOSTILE)], num_workers=0)
    shown = show(ldk.CombinedDataModule({"sales": series, HOSTILE: parts}))
    assert {"sales: Series", "sales: Targets", f"{HOSTILE}: Parts"} <= set(shown)


def test_names_and_cells_stay_text(shapes, show, browser):
    table = pd.read_csv(shapes / "boxes.csv").replace({"circle": HOSTILE, "square": LONG})
    shutil.copy(shapes / "images/00000.jpg", shapes / f"images/{HOSTILE}.jpg")
    table.loc[len(table)] = [f"{HOSTILE}.jpg", HOSTILE, 5, 5, 5, 20]
    table.to_csv(shapes / "boxes.csv", index=False)
    cells = pd.DataFrame({HOSTILE: [HOSTILE, LONG] * 20, "y": [HOSTILE, HOSTILE, LONG, LONG] * 10})
    for module, least in [
        (ldk.DetectionDataModule(shapes / "boxes.csv", num_workers=0), 3),
        (ldk.TabularDataModule(cells, "y"), 3),
        (ldk.TextDataModule(cells, text=HOSTILE, target="y"), 3),
    ]:
        show(module)
        assert browser.evaluate("document.body.innerText").count(HOSTILE) >= least


def test_the_verdict_leads_to_the_findings_with_pairs_side_by_side(shapes, show, browser):
    train, val = (ldk.DetectionDataModule(shapes / "boxes.csv").indices(split)[0] for split in ("train", "val"))
    shutil.copy(shapes / f"images/{train:05d}.jpg", shapes / f"images/{val:05d}.jpg")
    assert show(ldk.DetectionDataModule(shapes / "boxes.csv", num_workers=0))[-1] == "Findings"
    browser.resize(360)
    top = "document.getElementById('findings').getBoundingClientRect().top"
    assert browser.evaluate(top) > 900
    assert 0 <= round(browser.evaluate(f"document.querySelector('.verdict a').click(), {top}")) < 900
    link = "document.querySelector('.summary a')"
    assert browser.evaluate(f"{link}.click(), document.querySelector(':target h3').innerText == {link}.innerText")
    pair = "[...document.querySelector('figure:has(img + img)').querySelectorAll('img')]"
    first, second = browser.evaluate(f"{pair}.map(it => it.getBoundingClientRect().toJSON())")
    assert first["top"] == second["top"] and first["right"] <= second["left"]
