"""What the overview says of known data, and that it stays small."""

import io
import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import PIL.Image
import pytest

import lightning_data_kit as ldk
from lightning_data_kit.images.thumbnails import thumbnail
from lightning_data_kit.inspection import Finding, Place, Report
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.inspection.overview import distribution


def figures(report):
    assert "No overview" not in [section.title for section in report.overview], report.overview
    return {(section.title, figure.title): figure for section in report.overview for figure in section.figures}


def pixels(jpeg):
    return np.asarray(PIL.Image.open(io.BytesIO(jpeg))).astype(int)


@pytest.fixture
def corners(tmp_path):
    """Images of 400 by 200 with a wide red box at the top left, and a blue square at the bottom right."""
    rows, rng = [], np.random.default_rng(0)
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for number in range(10):
        image, mask = rng.integers(0, 60, (200, 400, 3), np.uint8), np.zeros((200, 400), np.uint8)
        image[10:40, 20:80], image[150:180, 330:360] = (255, 0, 0), (0, 0, 255)
        mask[10:40, 20:80], mask[150:180, 330:360] = 1, 2
        PIL.Image.fromarray(image).save(tmp_path / f"images/{number}.jpg")
        PIL.Image.fromarray(mask).save(tmp_path / f"masks/{number}.png")
        rows += [(f"{number}.jpg", "red", 20, 10, 80, 40), (f"{number}.jpg", "blue", 330, 150, 360, 180)]
    pd.DataFrame(rows, columns=["filename", "class", "xmin", "ymin", "xmax", "ymax"]).to_csv(
        tmp_path / "boxes.csv", index=False
    )
    return tmp_path


def assert_galleries_show_their_class(found):
    for name, channel in (("red", 0), ("blue", 2)):
        shown = [pixels(sample.thumbnails[0]) for sample in found["Examples", name].samples]
        assert shown and all((own[..., channel] - own[..., 1] > 100).mean() > 0.08 for own in shown)


@pytest.mark.parametrize("arguments", [{"image_size": 32}, {"background": False}])
def test_boxes_are_described_in_the_files_pixels(corners, arguments):
    found = figures(ldk.DetectionDataModule(corners / "boxes.csv", num_workers=0, **arguments).check())
    assert_galleries_show_their_class(found)
    assert found["Image sizes", "Width and height in pixels"].labels == ["400 \N{MULTIPLICATION SIGN} 200"]
    assert np.argwhere(found["Boxes", "Centers in the image"].counts).tolist() == [[2, 2], [16, 17]]
    assert found["Boxes", "Aspect ratio, width to height"].labels == ["1:1", "2:1"]
    assert found["Boxes", "Boxes per image"].counts == {"train": [8], "val": [2]}


@pytest.mark.parametrize("arguments", [{}, {"task": "multilabel"}, {"tiles": ldk.Tiles(200)}])
def test_masks(corners, arguments):
    folders = {"images": corners / "images", "masks": corners / "masks"}
    module = ldk.SegmentationDataModule(**folders, classes=["rest", "red", "blue"], num_workers=0, **arguments)
    found = figures(module.check())
    assert_galleries_show_their_class(found)
    shares = found["Class balance", "Pixels by class"]
    assert shares.labels[-2:] == ["red", "blue"] and shares.counts["val"][-2] == 2 * shares.counts["val"][-1]


def test_a_finding_in_a_tiled_scene_has_its_thumbnail(corners, found):
    with (corners / "boxes.csv").open("a") as table:
        print("0.jpg,blue,330,150,360,180", file=table)
    module = ldk.DetectionDataModule(corners / "boxes.csv", tiles=ldk.Tiles(100), num_workers=0)
    (place,) = found(module)["duplicate_box"].places
    assert pixels(place.thumbnails[0])[112, 112, 2] > 200
    assert_galleries_show_their_class(figures(module.check()))


def test_columns_by_split():
    days = pd.date_range("2020-01-01", periods=100)
    train = pd.DataFrame({"age": np.arange(100.0), "city": ["a", "b"] * 50, "day": days, "y": np.sin(range(100))})
    val = train[:20].assign(age=[np.nan] * 10 + [99.0] * 10, city="c")
    found = figures(ldk.TabularDataModule(train, "y", val=val).check())
    assert list(found) == [("Targets", "y"), ("Columns", "age"), ("Columns", "city"), ("Columns", "day")]
    age, city = found["Columns", "age"], found["Columns", "city"]
    assert sum(age.counts["val"][-2:]) == 10 and "0 to 99" in age.note and "Missing in 50% of val" in age.note
    assert (city.labels, city.counts) == (["a", "b", "c"], {"train": [50, 50, 0], "val": [0, 0, 20]})
    assert "2020-01-01 to 2020-04-09" in found["Columns", "day"].note


def test_tags_are_counted():
    frame = pd.DataFrame({"x": np.sin(range(60)), "tags": [["red"], ["red", "new"], []] * 20})
    tags = figures(ldk.TabularDataModule(frame, val=None).check())["Columns", "tags"]
    assert (tags.labels, tags.counts) == (["red", "new"], {"train": [40, 20]})


def test_a_sample_that_fails_when_it_is_read_again_costs_only_the_overview():
    class Flaky(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += index == 7
            if index == 7 and self.reads > 1:
                raise OSError("gone")
            return super().__getitem__(index)

    data = Flaky((float(number), number // 7) for number in range(8))
    report = ldk.DatasetDataModule(data, val=None, batch_size=1, shuffle=False, num_workers=0).check()
    assert report.ok and [(it.title, "gone" in it.note) for it in report.overview] == [("No overview", True)]


def test_a_wide_table_with_many_classes_shows_what_has_shifted_and_says_what_is_left_out():
    train = pd.DataFrame(np.random.default_rng(0).normal(size=(2400, 200))).add_prefix("c")
    train = train.assign(y=[f"class {number % 1200}" for number in range(2400)])
    report = ldk.TabularDataModule(
        train[:1200], "y", val=train[1200:].assign(c150=train.c150 + 2), task="classification"
    ).check()
    assert report.overview[-1].figures[0].title == "c150"
    page = report.to_html()
    assert "The 60 of 200 columns" in page and "leaves out the last 200" in page and len(page) < 300_000


def test_a_long_table_is_sampled():
    report = ldk.TabularDataModule(pd.DataFrame({"x": np.sin(range(50_000))})).check()
    assert sum(figures(report)["Columns", "x"].counts["train"]) == 20_000 and "20,000 rows" in report.to_html()


def test_texts_are_shown_under_their_class():
    frame = pd.DataFrame({"text": [f"{['good', 'bad'][n % 2]} {n}" for n in range(40)], "y": ["good", "bad"] * 20})
    found = figures(ldk.TextDataModule(frame, text="text", target="y").check())
    for name in ("good", "bad"):
        assert [sample.text.split()[0] for sample in found["Examples", name].samples] == [name] * 3


def test_a_series_has_the_colors_of_its_splits():
    sales = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=100), "sold": np.arange(100.0)})
    module = ldk.TimeSeriesDataModule(sales, time="day", target="sold", history=7, horizon=2)
    values = figures(module.check())["Series", "sold"].values
    assert np.nanmin(values["train"]) == 0 and np.nanmax(values["val"]) == 99
    assert np.nanmax(values["train"]) == np.nanmin(values["val"]) == module.indices("val").min() - 1


@hypothesis.settings(max_examples=200, deadline=None, derandomize=True)
@hypothesis.given(st.lists(st.floats() | st.integers(-(2**63), 2**63)), st.sampled_from([0, 1e15, 1.7e18]))
def test_any_numbers_are_all_counted_and_drawn(values, offset):
    figure = distribution("x", {"train": np.add(np.array(values, float), offset), "val": []})
    assert sum(figure.counts["train"]) == np.isfinite(np.array(values, float)).sum()
    assert "nan" not in Report("x", overview=[Section("x", [figure])]).to_html().partition("</style>")[2]


def test_the_json_has_its_fields_and_no_overview():
    fields = json.loads(ldk.DatasetDataModule([(float(n), n % 2) for n in range(50)]).check().to_json())
    assert {"format", "ok", "title", "samples", "findings", "classes", "histograms"} <= fields.keys()
    assert fields["format"] == 1 and "overview" not in fields


def test_a_thumbnail_zooms_on_a_speck_and_marks_it():
    image = np.zeros((2000, 3000, 3), np.uint8)
    image[1000:1004, 200:204] = 255
    shown = pixels(thumbnail(image, [200, 1000, 204, 1004]))
    assert shown[108:116, 108:116].min() > 200 and (shown[..., 0] - shown[..., 1] > 150).sum() > 50
    for box in ([-50, -50, -10, -10], [5, 5, 5, 5], [9, 9, 1, 1], [0, 0, 9000, 9000]):
        assert max(pixels(thumbnail(image, box)).shape) == 224


def test_thumbnails_that_look_alike_are_shown_once():
    grays = [0, 1, 2, 3, 200, 201]
    places = [Place(f"gray {gray}", [thumbnail(np.full((9, 9, 3), gray, np.uint8))]) for gray in grays]
    page = Report("x", findings=[Finding("x", "warning", "train", "", "", 6, places)]).to_html()
    assert page.count("<img") == 2 and all(place.text in page for place in places)


def test_the_page_shows_data_that_has_only_a_predict_split():
    samples = [{"size": float(number), "kind": number % 2} for number in range(30)]
    page = ldk.DatasetDataModule(None, predict=samples, num_workers=0).check().to_html()
    assert '<path class="s3"' in page
    assert '<td class="s3"' in page
