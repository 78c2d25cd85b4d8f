"""SegmentationDataModule against webdataset and litData, from a disk or from S3.

    python -m benchmarks.segmentation [--images FOLDER --masks FOLDER] [--size 352] [--rclone PATH]

Every contender reads the same files, takes a random square crop to ``--size``, flips, changes brightness and contrast,
and ends in float32 images and int64 masks. The peers keep their workers, decode with OpenCV, augment with
albumentations or torchvision v2, and carry uint8 to the main process.
"""

import argparse
import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")

import albumentations
import boto3
import cv2
import litdata
import numpy as np
import torch
import webdataset
from litdata.streaming import Cache, downloader
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.caching import ALL, CACHES, training_loader
from benchmarks.shards_s3 import delayed_s3
from benchmarks.timing import check_comparable, first_epochs, race, report, report_own_transforms
from lightning_data_kit import Augment, SegmentationDataModule, write_shards
from lightning_data_kit.segmentation.folders import paired_folders
from lightning_data_kit.segmentation.mask_files import stored_mask
from lightning_data_kit.vision.decoding import decode

BATCH, SHARDS, CROP, COLOR = 16, 12, (0.4, 0.65), 0.2
LIMIT = "decoding alone"


def generated(kind: str) -> list[tuple[bytes, bytes]]:
    """Return pairs with smooth regions and some noise, which compress about as photos do."""
    rng, pairs = np.random.default_rng(0), []
    for _ in range(24):
        smooth = cv2.resize(rng.integers(0, 256, (18, 24, 3), np.uint8), (480, 360), interpolation=cv2.INTER_CUBIC)
        image = cv2.add(smooth, rng.integers(0, 6, smooth.shape, np.uint8))
        mask = cv2.imencode(".png", smooth[..., 0] // 64)[1].tobytes()
        pairs.append(
            (
                cv2.imencode(f".{kind}", image, [cv2.IMWRITE_PNG_COMPRESSION, 6][: 2 * (kind == "png")])[1].tobytes(),
                mask,
            )
        )
    return pairs


def write(pairs: list[tuple[bytes, bytes]], count: int, folder: Path) -> None:
    """Write each pair many times, as tars and as litData's chunks."""
    samples = [{"image": image, "mask": mask} for image, mask in (pairs * count)[:count]]
    write_shards(samples, folder / "tars", samples_per_shard=count // SHARDS)
    (folder / "chunks").mkdir()
    cache = Cache(str(folder / "chunks"), chunk_size=count // SHARDS)
    for number, sample in enumerate(samples):
        cache[number] = sample
    cache.done()
    cache.merge()


def albumentations_list(size: int) -> list:
    return [
        albumentations.RandomResizedCrop((size, size), CROP, ratio=(1, 1)),
        albumentations.HorizontalFlip(),
        albumentations.RandomBrightnessContrast(COLOR, COLOR, p=1),
    ]


def v2_list(size: int) -> list:
    return [v2.RandomResizedCrop(size, CROP, ratio=(1, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(COLOR, COLOR)]


def decoded(sample: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    image, mask = (
        np.frombuffer(next(sample[key] for key in keys if key in sample), np.uint8)
        for keys in (("image", "jpg", "png"), ("mask", "mask.png"))
    )
    return cv2.imdecode(image, cv2.IMREAD_COLOR_RGB), cv2.imdecode(mask, cv2.IMREAD_UNCHANGED)


class WithAlbumentations:
    """A peer's work on one sample."""

    def __init__(self, size: int) -> None:
        self.augment = albumentations.Compose(albumentations_list(size))

    def __call__(self, sample: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        image, mask = decoded(sample)
        done = self.augment(image=image, mask=mask)
        return torch.from_numpy(done["image"]).permute(2, 0, 1), torch.from_numpy(done["mask"])


class WithV2:
    def __init__(self, size: int) -> None:
        self.augment = v2.Compose([*v2_list(size), v2.ToPureTensor()])

    def __call__(self, sample: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        image, mask = decoded(sample)
        return self.augment(tv_tensors.Image(torch.from_numpy(image).permute(2, 0, 1)), tv_tensors.Mask(mask))


def epoch(loader: Iterable[Any], before: Callable[[], None] | None = None) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield one epoch's model-ready batches."""
    if before:
        before()
    for images, masks in loader:
        yield (images.float().div_(255), masks.long()) if images.dtype == torch.uint8 else (images, masks)


def statistics(batches: Iterable[Any], size: int) -> np.ndarray:
    """Check an epoch's batches, and return its number of samples, mean pixel and mean class."""
    rows = []
    for images, masks in batches:
        assert images.shape[1:] == (3, size, size) and (images.dtype, masks.dtype) == (torch.float32, torch.int64)
        rows.append([len(images), float(images[..., ::8, ::8].mean()), float(masks[:, ::8, ::8].float().mean())])
    return np.array([np.sum(rows, axis=0)[0], *np.mean(rows, axis=0)[1:]])


@functools.cache
def s3_client(process: int) -> Any:
    return boto3.client("s3")


def open_s3(url: str, *arguments: Any, **options: Any) -> Any:
    """Stream a shard for webdataset over a kept connection, which beats a command in a pipe."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return s3_client(os.getpid()).get_object(Bucket=bucket, Key=key)["Body"]


def forget_chunks(folder: Path) -> None:
    """Make litData fetch again, as it must when the data is larger than its cache."""
    for path in folder.rglob("*.bin"):
        path.unlink(missing_ok=True)


def decoding_alone(pairs: list[tuple[bytes, bytes]], count: int) -> Callable[[], int]:
    """Return the limit for any loader with our decoders: every core decodes from memory and does nothing else."""

    def work(batch: list[tuple[bytes, bytes]]) -> int:
        return len([(decode(image), stored_mask(mask)) for image, mask in batch])

    options: dict[str, Any] = {"num_workers": os.cpu_count(), "persistent_workers": True, "collate_fn": work}
    return functools.partial(sum, torch.utils.data.DataLoader((pairs * count)[:count], BATCH, **options))


def contenders(root: str, scratch: Path, size: int, peer_workers: list[int]) -> dict[str, Callable[[], Iterator]]:
    """Return, for each contender, a function that gives one epoch's batches."""
    remote, found = "://" in root, {}
    augment = Augment(hflip=0.5, crop=CROP, brightness=COLOR, contrast=COLOR)
    for name, transforms, cache in (
        *(("Augment", augment, cache) for cache in CACHES),
        ("albumentations", albumentations_list(size), ALL),
        ("torchvision v2", v2_list(size), ALL),
    ):
        module = SegmentationDataModule(
            f"{root}/tars", val=None, image_size=size, batch_size=BATCH, train_transforms=transforms
        )
        found[f"kit, {name}, {cache}"] = functools.partial(epoch, training_loader(module, cache))
    webdataset.gopen_schemes["s3"] = open_s3
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # litData's fast client, for a server without TLS
    urls = [f"{root}/tars/shard-{number:06d}.tar" for number in range(SHARDS)]
    for workers in peer_workers:
        options: dict[str, Any] = {"batch_size": BATCH, "num_workers": workers, "persistent_workers": True}
        for library, work in (("albumentations", WithAlbumentations(size)), ("torchvision v2", WithV2(size))):
            tars = webdataset.WebDataset(urls, shardshuffle=SHARDS).shuffle(100).map(work)
            loader = torch.utils.data.DataLoader(tars, **options)
            found[f"webdataset + {library}, {workers} workers"] = functools.partial(epoch, loader)
        kept = scratch / f"litdata-{workers}"
        chunks = litdata.StreamingDataset(
            f"{root}/chunks",
            str(kept) if remote else None,
            shuffle=True,
            transform=WithAlbumentations(size),
            storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]} if remote else None,
        )
        loader = litdata.StreamingDataLoader(chunks, **options)
        found[f"litData + albumentations, {workers} workers"] = functools.partial(
            epoch, loader, functools.partial(forget_chunks, kept)
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", help="a folder of real images")
    parser.add_argument("--masks", help="the folder of their masks")
    parser.add_argument("--kind", choices=["png", "jpg"], default="png", help="the type of generated images")
    parser.add_argument("--size", type=int, default=352)
    parser.add_argument("--samples", type=int, default=SHARDS * BATCH * 5, help=f"a multiple of {SHARDS}")
    parser.add_argument("--peer-workers", type=int, nargs="+", default=[os.cpu_count()])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rclone", help="read from an S3 server, which this program serves with 30 ms of delay")
    parser.add_argument("--without", nargs="*", default=[], help="leave out contenders with these words in their name")
    args = parser.parse_args()
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    if args.images:
        folders = paired_folders(args.images, args.masks)
        pairs: Any = [(folders.read(at, "image"), folders.read(at, "mask")) for at in range(len(folders.names))]
    else:
        pairs = generated(args.kind)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        os.environ["LDK_CACHE_DIR"] = f"{name}/cache"
        write(pairs, args.samples, folder := Path(name, "served", "data"))
        if args.rclone:
            stack.enter_context(delayed_s3(folder.parent, args.rclone, 0.03))
        root = "s3://data" if args.rclone else str(folder)
        epochs = contenders(root, Path(name), args.size, args.peer_workers)
        epochs = {name: run for name, run in epochs.items() if not any(word in name for word in args.without)}
        found, first = first_epochs(epochs, functools.partial(statistics, size=args.size), args.samples)
        check_comparable(found)
        runs = {name: lambda run=run: sum(len(images) for images, _ in run()) for name, run in epochs.items()}
        runs[LIMIT] = decoding_alone(pairs, args.samples)
        runs[LIMIT]()  # its workers start now too: after a fork, the next write to each page of this process is slow
        rates = race(runs, args.rounds, warm_up=False, pause=0.3)
    title = f"Segmentation, {args.images or args.kind} to {args.size} px, from {'S3' if args.rclone else 'a disk'}"
    peer = f"webdataset + {{}}, {args.peer_workers[0]} workers"
    report_own_transforms(title, rates, ("albumentations", "torchvision v2"), peer)
    report(title, rates, limits=(LIMIT,))
    report(f"{title}, the first epoch", first)


if __name__ == "__main__":
    main()
