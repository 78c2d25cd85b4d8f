"""Check the device path on CUDA, and time real models against a tuned DataLoader and ready-made batches.

python -m benchmarks.gpu             # what `make gpu` runs
python -m benchmarks.gpu --rehearse  # the same code at a tiny size on a simulated GPU, whose figures mean nothing
"""

import argparse
import logging
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch

from benchmarks import gpu_feeding, gpu_training
from benchmarks.pictures import photos
from lightning_data_kit.engine.loading.placement import auto_workers
from tests.device.checks import CHECKS
from tests.device.data import write_data
from tests.device.gpus import gpu_named

PARTS = ("checks", "ResNet-50", "detector", "feeding")


def failed_checks(gpu, folder: Path, word: str) -> list[str]:
    failed = []
    write_data(folder)
    for name in (name for name in CHECKS if word in name):
        try:
            CHECKS[name](gpu, folder)
        except Exception:
            failed.append(name)
            print(traceback.format_exc(limit=-3))
        print(f"{'FAILED' if name in failed else 'passed'}  {name}", flush=True)
    return failed


def run(gpu, folder: Path, options: argparse.Namespace) -> list[str]:
    """Run the chosen parts, and return the checks that have failed."""
    failed = failed_checks(gpu, folder / "checks", options.k) if "checks" in options.parts else []
    table = photos(folder / "photos", *((4, 64) if options.rehearse else (320, 540)))
    for name, task in gpu_training.TASKS.items():
        if name in options.parts:
            sized = task(side=32, batch_size=2) if options.rehearse else task()
            gpu_training.compare(sized, gpu, table, options.workers, options.rehearse)
    if "feeding" in options.parts:
        gpu_feeding.measure(table, gpu.device, *((16, 1) if options.rehearse else ()))
    return failed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("-k", default="", help="run only the checks whose names have this in them")
    parser.add_argument("--workers", type=int, default=max(auto_workers(1) - 1, 1))
    parser.add_argument("--rehearse", action="store_true")
    options, start = parser.parse_args(arguments), time.perf_counter()
    if not (options.rehearse or torch.cuda.is_available()):
        raise SystemExit(
            f"No GPU: torch {torch.__version__} finds no CUDA device, so nothing was checked or timed. "
            "To try the code on a simulated one, run `make gpu ARGS=--rehearse`."
        )
    name = "A simulated GPU, whose figures mean nothing" if options.rehearse else torch.cuda.get_device_name()
    print(f"{name}; torch {torch.__version__}; {options.workers} workers", flush=True)
    with tempfile.TemporaryDirectory() as folder, gpu_named("simulated" if options.rehearse else "cuda") as gpu:
        os.environ["LDK_CACHE_DIR"] = str(Path(folder, "cache"))
        failed = run(gpu, Path(folder), options)
    print(f"\nFinished in {time.perf_counter() - start:.0f} s.")
    if failed:
        raise SystemExit(f"These checks failed: {', '.join(failed)}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    main()
