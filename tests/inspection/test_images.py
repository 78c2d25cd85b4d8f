import html.parser
import json
import shutil

import numpy as np
import pandas as pd
import PIL.Image
import PIL.ImageEnhance
import PIL.ImageOps
import pytest

from lightning_data_kit import Augment, DataError, DetectionDataModule, SegmentationDataModule, toy
from lightning_data_kit.images import likeness
from lightning_data_kit.inspection import copies
from lightning_data_kit.vision import drawing
from tests.tars import encoded, pair, pair_members, pair_shards, write_tar

pytestmark = pytest.mark.slow

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


def detection(folder, **arguments):
    return DetectionDataModule(folder / "boxes.csv", folder / "images", **{"num_workers": 0, **arguments})


def append(folder, *rows):
    """Add rows to the table, and return the line of the first."""
    before = (folder / "boxes.csv").read_text()
    (folder / "boxes.csv").write_text(before + "".join(f"{row}\n" for row in rows))
    return before.count("\n") + 1


def texts(finding):
    return [place.text for place in finding.places]


def colors(picture):
    return {color for _, color in picture.getcolors(1 << 24)}


def test_clean_data_has_no_findings_in_any_number_of_workers(clean_shapes):
    module = detection(clean_shapes, val=0.3, test=0.2, image_size=48, train_transforms=Augment(hflip=0.5))
    state, report = module.state_dict(), module.check()
    assert report.ok and not report.findings and "No problems found" in str(report)
    assert report.samples == {"train": 75, "val": 45, "test": 30}
    boxes = (clean_shapes / "boxes.csv").read_text().count("\n") - 1
    assert report.classes.labels == ["circle", "square", "triangle"]
    assert np.sum(list(report.classes.counts.values())) == np.sum(list(report.histograms[0].counts.values())) == boxes
    assert module.state_dict() == state
    module.num_workers = 2
    assert module.check().to_json() == report.to_json()


def test_mosaics_are_checked_and_drawn(clean_shapes, found):
    module = detection(clean_shapes, image_size=64, batch_size=1, train_transforms=Augment(mosaic=1, mixup=1))
    assert not found(module)
    assert module.preview().size == (268, 286)


def test_bad_boxes_are_named_by_line(shapes, found):
    rows = ["00003.jpg,circle,9,9,9,20", "00004.jpg,square,5,5,20,20", "00004.jpg,square,5,5,20,20"]
    line = append(shapes, *rows, "00005.jpg,circle,10,10,13,30")
    findings = found(detection(shapes, val=None, image_size=32))
    assert {kind: texts(finding) for kind, finding in findings.items()} == {
        "empty_box": [f"boxes.csv line {line} (00003.jpg)"],
        "duplicate_box": [f"boxes.csv line {line + 2} (00004.jpg)"],
        "tiny_box": [f"boxes.csv line {line + 3} (00005.jpg)"],
    }
    assert "tiny_box" not in found(detection(shapes, val=None))


@pytest.mark.parametrize(("on_error", "severity"), [("raise", "error"), ("skip", "warning")])
def test_unreadable_files_do_not_end_the_check(shapes, found, on_error, severity):
    (shapes / "images/00001.jpg").write_text("not an image")
    (cut := shapes / "images/00002.jpg").write_bytes(cut.read_bytes()[:-300])
    findings = found(detection(shapes, on_error=on_error))
    assert "00001.jpg" in findings["refused"].advice
    assert ["00002.jpg" in text for text in texts(findings["unreadable"])] == [True]
    assert {finding.severity for finding in findings.values()} == {severity}


@pytest.mark.parametrize("row", ["gone.jpg,circle,1,1,9,9", "00001.jpg,circle,1,1,900,900"])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_what_set_up_refuses_is_one_finding(shapes, row, on_error):
    line = append(shapes, row)
    report = detection(shapes, on_error=on_error).check()
    assert not report.ok and [finding.kind for finding in report.findings] == ["refused"]
    assert f"line {line}" in str(report)


def test_the_check_goes_on_past_what_set_up_refuses(shapes):
    rows = pd.read_csv(shapes / "boxes.csv").assign(image_width=0, image_height=0).astype(object)
    rows.loc[0, "filename"], rows.loc[5, "xmax"], rows.loc[9, "xmax"] = "gone.jpg", -900, rows.xmin[9]
    rows.loc[20, ["image_width", "image_height"]], rows.loc[25, "image_width"] = 999, "wide"
    rows.loc[30, "ymin"], rows.loc[35, "ymax"], rows.loc[40, "class"], rows.loc[45, "filename"] = "1O", None, None, None
    rows.to_csv(shapes / "boxes.csv", index=False)
    report = (module := detection(shapes, val=None)).check()
    assert [(it.kind, it.count) for it in report.findings] == [("refused", 1)] * 8 + [("empty_box", 1)]
    assert all(
        str(report).count(f"line {row + 2}{end}") == 1 for row, end in ((0, ":"), (5, " "), (30, ":"), (40, ":"))
    )
    assert sum(report.classes.counts["train"]) == len(rows) - 7
    with pytest.raises(DataError, match="an image's name"):
        module.setup()


def test_a_transform_that_fails_on_one_sample(clean_shapes, found):
    def fussy(sample):
        return sample if len(sample["boxes"]) < 3 else 1 / 0

    finding = found(detection(clean_shapes, val=None, train_transforms=fussy))["unreadable"]
    assert finding.count == len(finding.ids) > len(finding.places) and "ZeroDivisionError" in texts(finding)[0]


def test_copies_across_the_split(shapes, found):
    def opened(number):
        return PIL.Image.open(shapes / f"images/{number:05d}.jpg")

    (val := shapes / "val").mkdir()
    shutil.copy(shapes / "images/00010.jpg", val / "same.jpg")
    opened(11).save(val / "lossless.png")
    opened(12).resize((150, 120)).save(val / "resized.jpg")
    PIL.ImageOps.mirror(opened(13)).save(val / "mirrored.jpg", quality=70)
    PIL.ImageEnhance.Brightness(opened(14)).enhance(0.8).save(val / "darker.jpg")
    PIL.ImageOps.crop(opened(16), 1).save(val / "cut.png")
    PIL.ImageOps.flip(opened(15)).save(val / "other.jpg")
    (val / "boxes.csv").write_text(HEADER + "".join(f"{path.name},circle,1,1,20,20\n" for path in val.iterdir()))
    findings = found(detection(shapes, val=val / "boxes.csv", val_images=val))
    pairs = {kind: {tuple(text.split("'")[1::2]) for text in texts(findings[kind])} for kind in ("leak", "near_leak")}
    assert pairs == {
        "leak": {("same.jpg", "00010.jpg"), ("lossless.png", "00011.jpg")},
        "near_leak": {
            ("resized.jpg", "00012.jpg"),
            ("mirrored.jpg", "00013.jpg"),
            ("darker.jpg", "00014.jpg"),
            ("cut.png", "00016.jpg"),
        },
    }
    assert findings["leak"].severity == "error" and len(findings["leak"].places[0].thumbnails) == 2
    assert [text.split()[0] for text in texts(findings["missing_class"])] == ["'square'", "'triangle'"]


def test_an_equal_page_is_found_among_many_that_look_alike(tmp_path, found):
    for number in range(41):
        page = np.repeat(np.arange(64, dtype=np.uint8)[:, None] * 3, 64, axis=1)
        page[8, number if number < 40 else 17] += 1
        PIL.Image.fromarray(page).save(tmp_path / f"{number:02d}.png")
    (tmp_path / "boxes.csv").write_text(HEADER + "".join(f"{number:02d}.png,a,1,1,20,20\n" for number in range(41)))
    finding = found(DetectionDataModule(tmp_path / "boxes.csv", val=[39, 40]))["leak"]
    assert [text.split("'")[1::2] for text in texts(finding)] == [["40.png", "17.png"]]


def test_a_damaged_partner_is_not_blamed_on_its_mosaic(shapes, found):
    (cut := shapes / "images/00002.jpg").write_bytes(cut.read_bytes()[:-300])
    module = detection(shapes, val=None, image_size=32, train_transforms=Augment(mosaic=1))
    assert found(module)["unreadable"].ids == [2]


@pytest.mark.parametrize(("on_error", "severity"), [("raise", "error"), ("skip", "warning")])
def test_one_splits_faults_do_not_hide_anothers(shapes, on_error, severity):
    toy.shapes(val := shapes.parent / "val", 30, 64, seed=1)
    for folder in (shapes, val):
        (folder / "images/00001.jpg").write_text("not an image")
    report = detection(shapes, val=val / "boxes.csv", val_images=val / "images", on_error=on_error).check()
    assert sorted((it.split, it.severity) for it in report.findings) == [("train", severity), ("val", severity)]


def test_plain_images_and_scenes_that_differ_in_one_place_are_no_copies(clean_shapes):
    scene = np.array(PIL.Image.open(clean_shapes / "images/00000.jpg").resize((200, 200)))
    other = scene.copy()
    other[90:102, 90:102] += 128
    assert likeness.are_alike(scene, scene // 2) and not likeness.are_alike(scene, other)
    assert not likeness.are_alike(np.full((40, 40, 3), 10, np.uint8), np.full((40, 40, 3), 200, np.uint8))


def test_the_search_finds_near_sketches_among_many():
    rng = np.random.default_rng(0)
    known = rng.integers(0, 1 << 32, (50_000, 16), np.uint32)
    noise = np.packbits(rng.random((500, 512)) < 0.04, axis=1).view(np.uint32)
    asked = np.concatenate([known[:500] ^ noise, rng.integers(0, 1 << 32, (500, 16), np.uint32)])
    pairs = copies.close_pairs(np.concatenate([known, asked])[:, None], likeness.MOST_BITS)
    assert pairs.tolist() == [[len(known) + number, number] for number in range(500)]


def test_names_and_labels_stay_text(shapes):
    name, label = "<img src=x>\x1b[31m.jpg", "<script>a('&')</script>\x1b[2J"
    shutil.copy(shapes / "images/00000.jpg", shapes / "images" / name)
    append(shapes, f"{name},{label},5,5,6,20")
    report, tags, shown = detection(shapes).check(), [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append((tag, attributes)), shown.append
    parser.feed(report.to_html())
    sources = [dict(attributes)["src"] for tag, attributes in tags if tag == "img"]
    assert sources and all(source.startswith("data:image/jpeg;base64,") for source in sources)
    assert "script" not in dict(tags) and "<script>" not in report._repr_html_()
    for text in ("".join(shown), str(report)):
        assert "<img src=x>\\x1b[31m.jpg" in text and "<script>a('&')</script>\\x1b[2J" in text and "\x1b" not in text
    assert label in json.loads(report.to_json())["classes"]["labels"]


def test_masks(tmp_path, found):
    report = SegmentationDataModule(pair_shards(tmp_path), classes=["a", "b", "c"], num_workers=2).check()
    assert not report.findings and np.sum(list(report.classes.counts.values())) == 30 * 24 * 32
    image, mask = pair(40)
    bad = [("wide.png", encoded(image)), ("wide.mask.png", encoded(mask[:, :30]))]
    bad += [("high.png", encoded(image)), ("high.mask.png", encoded(mask + 5))]
    write_tar(tmp_path / "part-9.tar", bad)
    write_tar(tmp_path / "val/0.tar", pair_members([3, 50], key="val{}"))
    findings = found(SegmentationDataModule(f"{tmp_path}/*.tar", val=tmp_path / "val", num_classes=3))
    high, wide = sorted(texts(findings["unreadable"]))
    assert "part-9.tar" in wide and "30x24" in wide and "5, 6, 7" in high
    assert [text.split("'")[1::2] for text in texts(findings["leak"])] == [["val3", "0003"]]


def test_a_mask_without_labels_and_an_image_with_two_masks(tmp_path, found):
    pair_shards(tmp_path)
    (image, mask), (other, _) = pair(3), pair(41)
    added = [("again.png", encoded(image)), ("again.mask.png", encoded(np.roll(mask, 5, axis=1)))]
    added += [("void.png", encoded(other)), ("void.mask.png", encoded(np.full_like(mask, 255)))]
    write_tar(tmp_path / "part-9.tar", added)
    findings = found(SegmentationDataModule(f"{tmp_path}/*.tar", val=None))
    assert findings.keys() == {"duplicate", "conflicting_labels", "ignored_mask"}
    assert [text.split("'")[1] for text in texts(findings["ignored_mask"])] == ["void"]


def test_preview_draws_the_batch_of_that_step(clean_shapes, tmp_path):
    module = detection(
        clean_shapes, image_size=256, batch_size=2, normalize="imagenet", train_transforms=Augment(hflip=1)
    )
    picture, batch = module.preview(epoch=2, step=3, path=tmp_path / "batch.png"), module.batch_at(2, 3)
    tile = np.array(PIL.Image.open(tmp_path / "batch.png"))[6:262, 6:262]
    pixels = batch.normalization.undo(batch.images)[0].permute(1, 2, 0).numpy() * 255
    assert (np.abs(tile - pixels) < 1).all(axis=2).mean() > 0.9
    left, _, right, bottom = batch.targets[0]["boxes"][-1].int().tolist()
    assert tuple(tile[bottom - 1, (left + right) // 2]) == drawing.color(batch.targets[0]["labels"][-1].item())
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_preview_of_masks_has_a_legend_and_hatches_padding(tmp_path):
    picture = SegmentationDataModule(pair_shards(tmp_path), image_size=32, batch_size=2).preview("val")
    assert {drawing.color(number) for number in range(3)} <= colors(picture.crop((0, 286, *picture.size)))
    padding = min((picture.crop((6, top, 262, top + 16)) for top in (6, 246)), key=lambda part: len(colors(part)))
    assert colors(padding) in ({(0, 0, 0), (gray,) * 3} for gray in (127, 128))  # Pillow 13 rounds a blend


def test_real_images(real_data, found):
    findings = DetectionDataModule(real_data / "bccd/test.csv", real_data / "bccd/JPEGImages").check().findings
    assert sum(finding.count for finding in findings if finding.kind == "empty_box") == 2
    raccoons = DetectionDataModule(real_data / "raccoon/raccoon_labels.csv", real_data / "raccoon/images", val=[0, 12])
    assert [text.split("'")[1::2] for text in texts(found(raccoons)["leak"])] == [["raccoon-11.jpg", "raccoon-116.jpg"]]
    frames = SegmentationDataModule(None, real_data / "camvid/val", real_data / "camvid/valannot")
    assert found(frames).keys() == {"near_leak"}  # two frames in a row
