import functools
import os
import random

import albumentations as A
import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torch.utils.data.datapipes.map import SequenceWrapper
from torchvision.datasets import ImageFolder

from lightning_data_kit import DataError, DatasetDataModule, ResumeError
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.epochs import Position
from lightning_data_kit.testing import check_datamodule
from tests.helpers import Model, Rows, flat, ids_of, quiet_trainer

Module = functools.partial(DatasetDataModule, num_workers=0)

DRAWS = {"random": random.random, "numpy": np.random.randn, "torch": lambda: torch.rand(()).item()}


class Noisy(Dataset):
    def __init__(self, length, kinds=tuple(DRAWS), only=None):
        self.length, self.kinds, self.only = length, kinds, only

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        drawn = self.only in (None, index)
        return {"id": index, "noise": sum(DRAWS[kind]() for kind in self.kinds) if drawn else 0.0}


def jitter(sample):
    return {**sample, "x": sample["x"] + sum(draw() for draw in DRAWS.values())}


def noise_by_id(loader):
    return {
        i: noise for batch in loader for i, noise in zip(batch["id"].tolist(), batch["noise"].tolist(), strict=True)
    }


def test_it_keeps_the_contract():
    def jitter(sample):  # a local one, so that the ranks need not import this file
        return {**sample, "x": sample["x"] + random.random() + torch.rand(())}

    make = functools.partial(DatasetDataModule, Rows(41), test=0.15, predict=Rows(7), train_transforms=jitter)
    check_datamodule(make, world_sizes=(2,))


@pytest.mark.parametrize(
    "data", [Noisy(20), TensorDataset(torch.rand(20, 3), torch.arange(20))], ids=["noisy", "tensors"]
)
def test_each_way_of_reading_keeps_the_contract(data):
    check_datamodule(functools.partial(DatasetDataModule, data, val=None), world_sizes=())


@pytest.mark.parametrize("kind", DRAWS)
def test_draws_differ_between_samples_and_epochs(kind):
    loader = Module(Noisy(40, [kind]), val=None, batch_size=4).train_dataloader()
    assert len({*noise_by_id(loader).values(), *noise_by_id(loader).values()}) == 80


@pytest.mark.parametrize("kind", DRAWS)
def test_a_rare_draw_is_seeded_wherever_it_falls(kind):
    """The generator is first used in the first batch at one size, and long after it at the others."""
    runs = [
        noise_by_id(Module(Noisy(40, [kind], only=33), val=None, shuffle=False, batch_size=size).train_dataloader())
        for size in (40, 4, 3)
    ]
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][33] != 0


@pytest.mark.parametrize(
    "generator", [np.random.default_rng(), random.Random(), A.Compose([A.GaussNoise(p=1)])], ids=type
)
def test_the_datasets_own_generator_is_seeded(generator):
    class Own(Noisy):
        def __getitem__(self, index):
            if isinstance(self.generator, A.Compose):
                return {"id": index, "noise": self.generator(image=np.full((4, 4, 3), 0.5, np.float32))["image"].mean()}
            return {"id": index, "noise": self.generator.random()}

    data = Own(12)
    data.generator = generator
    runs = [noise_by_id(Module(data, val=None, batch_size=3, num_workers=count).train_dataloader()) for count in (0, 2)]
    assert runs[0] == runs[1]
    assert len(set(runs[0].values())) == 12


MODULES_OWN = np.random.default_rng()


def noise_of_a_global(sample):
    return {**sample, "noise": MODULES_OWN.random()}


def noise_of_a_closure():
    compose = A.Compose([A.GaussNoise(p=1)])
    return lambda sample: {**sample, "noise": compose(image=np.full((4, 4, 3), 0.5, np.float32))["image"].mean()}


@pytest.mark.parametrize("transform", [noise_of_a_global, noise_of_a_closure()], ids=["global", "closure"])
def test_a_generator_that_a_function_uses_is_seeded_and_then_put_back(transform):
    class Inside(Rows):
        def __getitem__(self, index):
            return transform(super().__getitem__(index))

    before = MODULES_OWN.bit_generator.state
    for options in ({"data": Rows(12), "train_transforms": transform}, {"data": Inside(12)}):
        modules = [Module(**options, val=None, batch_size=3, num_workers=count) for count in (0, 2)]
        runs = [noise_by_id(module.train_dataloader()) for module in modules]
        assert runs[0] == runs[1]
        assert len(set(runs[0].values())) == 12
    assert MODULES_OWN.bit_generator.state == before


def test_large_samples_are_transformed_as_they_are_read():
    events = []

    class Noted(Rows):
        def __getitem__(self, index):
            events.append("read")
            return super().__getitem__(index)

    list(
        Module(Rows(2), val=Noted(12), batch_size=4, eval_transforms=lambda s: events.append("shrunk") or s).loader(
            "val"
        )
    )
    assert events[-16:] == ["read", "shrunk"] * 8


def test_large_batches_are_made_one_at_a_time():
    loader = Module([torch.zeros(1 << 14)] * 2000, val=None, batch_size=16).train_dataloader()
    assert len({batch.data_ptr() for batch in loader}) <= 4


def test_a_random_dataset_may_not_augment_its_held_out_samples():
    with pytest.raises(DataError, match=r"val split would be augmented.*train_transforms"):
        Module(Noisy(30)).setup("fit")
    with pytest.raises(DataError, match="test split would be augmented"):
        list(Module(Noisy(30), val=None, test=0.2).test_dataloader())
    assert len(noise_by_id(Module(Noisy(30), val=Noisy(5)).val_dataloader())) == 5


class Batched(Rows):
    def __getitems__(self, ids):
        self.calls.append(len(ids))
        return [Rows.__getitem__(self, index) for index in ids]

    __getitem__ = Rows.__getitem__


def test_getitems_is_used_also_through_a_subset_and_with_random_transforms():
    data = Batched(30, calls=[])
    module = Module(Subset(data, range(10, 30)), val=None, batch_size=5, train_transforms=jitter)
    assert sorted(flat(ids_of(module.train_dataloader()))) == list(range(10, 30))
    assert data.calls == [5] * 4


def test_getitems_does_not_bypass_a_subclass():
    class Shifted(Batched):
        def __getitem__(self, index):
            return {"id": index + 100}

    assert min(flat(ids_of(Module(Shifted(8, calls=[]), val=None).train_dataloader()))) == 100


def test_a_random_getitems_repeats_on_any_number_of_ranks():
    class RandomBatched(Noisy):
        def __getitems__(self, ids):
            return [self[index] for index in ids]

    module = Module(RandomBatched(24), val=None, global_batch_size=6)
    shares = [noise_by_id([module.batch_at(0, step, rank=r, world_size=2) for step in range(4)]) for r in range(2)]
    assert shares[0] | shares[1] == noise_by_id(module.train_dataloader())


def test_an_unreadable_sample_is_named_or_skipped():
    class Broken(Rows):
        def __getitem__(self, index):
            return 1 / 0 if index == 37 else super().__getitem__(index)

    with pytest.raises(DataError, match="sample 37: ZeroDivisionError"):
        list(Module(Broken(40), val=None, shuffle=False, batch_size=4).train_dataloader())
    loader = Module(Rows(5), val=Broken(40), batch_size=4, on_error="skip").val_dataloader()
    assert flat(ids_of(loader)) == [index for index in range(40) if index != 37]
    with pytest.raises(DataError, match=r"No sample of this batch.*sample 37"):
        list(Module(Rows(5), val=Broken(40), batch_size=1, on_error="skip").val_dataloader())


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("side", [2, 100])
def test_batches_equal_a_dataloaders(side, num_workers):
    rng = np.random.default_rng(0)
    samples = [
        (
            {"t": torch.rand(3, side, side).bfloat16(), "a": rng.random((side, side)).T, "name": f"n{index}"},
            [index, np.float32(index), index / 2],
        )
        for index in range(12)
    ]
    tensors = Subset(TensorDataset(torch.rand(20, side, side, 3), torch.arange(20)), [-1, *range(11)])
    for data in (samples, tensors):
        ours = list(Module(data, val=None, shuffle=False, batch_size=4, num_workers=num_workers).train_dataloader())
        assert content_digest(ours) == content_digest(list(DataLoader(data, batch_size=4)))


def test_collate_fn_makes_the_batch_and_its_draws_repeat():
    def collate(samples):
        return [len(sample) for sample in samples], torch.rand(()).item()

    make = functools.partial(Module, ["a" * n for n in range(1, 9)], val=None, batch_size=2, collate_fn=collate)
    batches = list(make().train_dataloader())
    assert batches == list(make(num_workers=2).train_dataloader())
    assert sorted(flat(lengths for lengths, _ in batches)) == list(range(1, 9))
    assert len({draw for _, draw in batches}) == 4


@pytest.mark.parametrize(
    "sample", [lambda n: torch.zeros(n), lambda n: np.zeros(n), lambda n: PIL.Image.new("L", (2, 2))]
)
def test_samples_that_do_not_stack_say_what_to_change(sample):
    with pytest.raises(DataError, match=r"cannot be stacked.*collate_fn"):
        list(Module([sample(n) for n in (1, 2, 3)], val=None).train_dataloader())


LABELS = [0] * 40 + [1] * 10


def with_targets(labels):
    return Rows(len(labels), targets=labels)


@pytest.mark.parametrize(
    "data",
    [
        with_targets(LABELS),
        with_targets(torch.tensor(LABELS)),
        TensorDataset(torch.zeros(50), torch.tensor(LABELS)),
        Subset(with_targets([7, *LABELS[::-1]]), range(50, 0, -1)),
        ConcatDataset([with_targets(LABELS[:45]), Subset(with_targets([0, *[1] * 5]), range(1, 6))]),
        [(torch.zeros(1), torch.tensor(label)) for label in LABELS],
        SequenceWrapper([{"label": label} for label in LABELS]),
        datasets.Dataset.from_dict({"label": LABELS[::-1]}).select(range(49, -1, -1)).with_format("torch"),
    ],
    ids=lambda data: type(data).__name__,
)
def test_labels_are_found_for_stratify_and_the_balanced_sampler(data):
    labels = np.array(LABELS)
    for seed in range(3):
        assert np.bincount(labels[Module(data, stratify=True, split_seed=seed).indices("val")]).tolist() == [8, 2]
    module = Module(data, val=None, sampler="balanced")
    assert 20 <= labels[module.train_dataloader().epochs.plan(Position()).share(0, 2, 0).ids].sum() <= 30
    assert module.num_classes == 2


def test_a_hugging_face_dataset_splits_by_its_columns_and_names_its_classes():
    features = datasets.Features({"who": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    data = datasets.Dataset.from_dict({"who": [f"p{n // 5}" for n in range(50)], "label": LABELS}, features=features)
    module = Module(data, group_by="who", batch_size=8)
    train, val = ({who for batch in module.loader(split) for who in batch["who"]} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (8, 2, set())
    assert module.classes == ["no", "yes"]
    with pytest.raises(DataError, match="Did you mean 'who'"):
        Module(data, group_by="whom").setup()
    with pytest.raises(DataError, match=r"mapping of \['train'\]"):
        Module({"train": data}).setup()


def test_an_image_folder_splits_by_file_name_wherever_it_lies(tmp_path):
    for number in range(20):
        (folder := tmp_path / "a" / ["cat", "dog"][number % 2]).mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (4, 4), (number, 0, 0)).save(folder / f"scene{number // 4}_{number}.png")
    module = Module(ImageFolder(tmp_path / "a"), group_by=r"scene\d+")
    assert module.classes == ["cat", "dog"]
    assert len({image.getpixel((0, 0))[0] // 4 for image, _ in module.datapipe("val")}) == 1
    state = module.state_dict()
    (tmp_path / "a").rename(tmp_path / "b")
    assert Module(ImageFolder(f"{tmp_path}/b/"), group_by=r"scene\d+").state_dict() == state


def test_copies_in_an_oversampled_subset_stay_on_one_side():
    module = Module(Subset(Rows(20), [*range(20)] * 3))
    assert not set(flat(ids_of(module.train_dataloader()))) & set(flat(ids_of(module.val_dataloader())))


def test_a_checkpoint_does_not_resume_into_another_dataset_of_the_same_length():
    first, second = (Module(TensorDataset(torch.arange(40) + shift), batch_size=4) for shift in (0, 1))
    next(iter(first.train_dataloader()))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ResumeError, match="data has changed"):
        next(iter(second.train_dataloader()))


def test_workers_do_not_inherit_a_file_that_set_up_opened():
    class Lazy(Rows, Dataset):
        opened_in = None

        def __getitem__(self, index):
            self.opened_in = self.opened_in or os.getpid()
            assert self.opened_in == os.getpid()
            return super().__getitem__(index)

    model = Model()
    quiet_trainer(max_epochs=1).fit(model, datamodule=Module(Subset(Lazy(30), range(20)), num_workers=1))
    assert len(model.evaluated) == 4


@pytest.mark.parametrize("data", [iter([1]), "folder", lambda: [1]], ids=["iterator", "path", "function"])
def test_what_is_not_a_dataset_is_refused(data):
    with pytest.raises(DataError, match="not a map-style dataset"):
        Module(data).setup()


def test_datapipe_gives_a_splits_samples_untransformed():
    module = Module(Rows(20), train_transforms=jitter)
    pipe = module.datapipe("train")
    assert content_digest(list(pipe)) == content_digest([Rows(20)[index] for index in module.indices().tolist()])
    assert len(pipe) == 16
    loaded = DataLoader(pipe.sharding_filter(), batch_size=3, num_workers=2)
    assert sorted(flat(ids_of(loaded))) == module.indices().tolist()
