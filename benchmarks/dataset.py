"""DatasetDataModule against a plain DataLoader with the same workers, over the same dataset and transforms.

Run as ``python -m benchmarks.dataset [--workers 0 1 2] [--folder IMAGE_FOLDER] [CASE ...]``. Without workers, the
rates are per second of CPU time.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.timing import race, report
from lightning_data_kit import DatasetDataModule

TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
FLOORS = {"DataLoader that seeds each sample": False, "DataLoader that seeds and copies each sample": True}


class Case(NamedTuple):
    dataset: Any
    batch_size: int
    transform: Any = None
    has_floor: bool = False  # whether to time the bare cost of seeding and copying too


class Items(Dataset):
    """Made (input, label) pairs, with a transform built in as torchvision's datasets have."""

    def __init__(self, length: int, read: Callable[[int], tuple[Any, int]], transform: Any = None) -> None:
        self.length, self.read, self.transform = length, read, transform

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        item, label = self.read(index)
        return item if self.transform is None else self.transform(item), label


def seeded(dataset: Items, transform: Any, copies: bool) -> Items:
    """Do no more than seed torch for each sample, and perhaps copy it."""
    seed, read = torch.default_generator.manual_seed, dataset.read

    def seeded_read(index: int) -> tuple[Any, int]:
        seed(index)
        item, label = read(index)
        return item.clone() if copies else item, label

    return Items(len(dataset), seeded_read, transform)


def stored(array: Any, length: int, convert: Callable[[Any], Any] = lambda item: item) -> Items:
    count = len(array)
    return Items(length, lambda index: (convert(array[index % count]), index % 10))


def noisy(values: torch.Tensor) -> torch.Tensor:
    return values + 0.1 * torch.randn(20)


def cases() -> dict[str, Callable[[], Case]]:
    rng = np.random.default_rng(0)

    def pictures(side: int, length: int) -> Items:
        return stored(rng.integers(0, 256, (64, side, side, 3), np.uint8), length, PIL.Image.fromarray)

    small = v2.Compose([v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip(), *TO_FLOAT])
    large = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *TO_FLOAT])
    return {
        "tensor-dataset": lambda: Case(TensorDataset(torch.rand(12800, 20), torch.arange(12800)), 64),
        "small-tensors": lambda: Case(stored(torch.rand(1000, 20), 12800), 64),
        "small-arrays": lambda: Case(stored(rng.random((1000, 20), np.float32), 12800), 64),
        "small-noise": lambda: Case(stored(torch.rand(1000, 20), 12800), 64, noisy, has_floor=True),
        "small-images": lambda: Case(pictures(32, 1280), 64, small),
        "large-tensors": lambda: Case(stored(torch.rand(64, 3, 224, 224), 1920), 32),
        "large-images": lambda: Case(pictures(400, 256), 32, large),
    }


def epoch(loader: Iterable[Any]) -> int:
    return sum(len(labels) for _, labels in loader)


def compare(name: str, case: Case, workers: int, rounds: int) -> None:
    dataset, batch_size, transform, has_floor = case
    with_transform = dataset
    if transform is not None:
        with_transform = Items(len(dataset), getattr(dataset, "read", dataset.__getitem__), transform)
    plain = DataLoader(with_transform, batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    module = DatasetDataModule(
        dataset, val=None, batch_size=batch_size, train_transforms=transform, num_workers=workers
    )
    loaders = {"DataLoader": plain, "kit": module.train_dataloader()}
    if has_floor and not workers:
        for label, copies in FLOORS.items():
            loaders[label] = DataLoader(seeded(dataset, transform, copies), batch_size, shuffle=True)
    epochs = {label: functools.partial(epoch, loader) for label, loader in loaders.items()}
    rates = race(epochs, rounds, clock=time.perf_counter if workers else time.process_time)
    report(f"{name}, batches of {batch_size}, {workers} workers", rates, limits=tuple(FLOORS))
    module.teardown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases())}; all by default")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="time an ImageFolder, with a folder for each class, in place of the cases")
    options = parser.parse_args()
    chosen = {name: cases()[name] for name in options.cases or cases()}
    if options.folder:
        chosen = {options.folder: lambda: cases()["large-images"]()._replace(dataset=ImageFolder(options.folder))}
    for name, make in chosen.items():
        case = make()
        for workers in options.workers:
            compare(name, case, workers, options.rounds)


if __name__ == "__main__":
    main()
