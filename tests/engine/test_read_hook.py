"""A subclass's ``read`` hands on to the library's, which must know the split."""

from concurrent.futures import ThreadPoolExecutor

from lightning_data_kit import DetectionDataModule, toy


class Threaded(DetectionDataModule):
    def read(self, data):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().read, data).result()


def test_read_may_hand_on_in_a_thread(tmp_path):
    train, val = toy.shapes(tmp_path / "a", 6, 32), toy.shapes(tmp_path / "b", 4, 48, seed=1)
    arguments = {"val": val, "val_images": val.parent, "predict": val.parent / "images", "num_workers": 0}
    threaded, plain = (kind(train, train.parent, **arguments) for kind in (Threaded, DetectionDataModule))
    for split in ("val", "predict"):
        (got,), (expected,) = threaded.loader(split), plain.loader(split)
        assert got.images.equal(expected.images) and len(got.images) == 4
