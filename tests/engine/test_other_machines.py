"""Workers under other start methods and schedulers, on bound CPUs, and without what Windows lacks."""

import importlib
import multiprocessing
import multiprocessing.reduction
import os
import pkgutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from lightning_data_kit import DatasetDataModule
from lightning_data_kit.engine.loading import placement
from lightning_data_kit.engine.loading.placement import Binding
from lightning_data_kit.storage.limits import cpu_quota, cpu_quotas
from lightning_data_kit.testing import run_ranks
from tests.helpers import Rows, quiet_trainer
from tests.kinds import KINDS, Watcher, make, planned, write_data
from tests.scripts import run_script

UNGUARDED = """
import multiprocessing
from lightning_data_kit import DataError, DatasetDataModule

multiprocessing.set_forkserver_preload(["lightning", "lightning_data_kit"])
for size in (9, 999_999):  # less and more than a pipe holds
    try:
        next(iter(DatasetDataModule(list(range(size)), num_workers=2).train_dataloader()))
    except DataError as error:
        print(error)
"""


def test_workers_that_die_of_a_script_without_a_main_guard_name_that(tmp_path):
    result = run_script(UNGUARDED, tmp_path, "forkserver")
    assert result.stdout.count('under `if __name__ == "__main__":`') == 2, result.stderr


def test_a_large_dataset_does_not_hang_a_spawned_worker_that_dies_at_its_start(tmp_path):
    script = "if __name__ != '__main__':\n    raise SystemExit(1)\n" + UNGUARDED  # without the time to import torch
    result = run_script(script, tmp_path, "spawn")
    assert result.stdout.count("died at its start") == 2, result.stderr


def test_a_script_that_ends_with_live_workers_exits(tmp_path):
    script = (
        "from lightning_data_kit import DatasetDataModule\n"
        "loader = DatasetDataModule(list(range(10)), batch_size=4, num_workers=1).train_dataloader()\n"
        "print(len(list(loader)))"
    )
    result = run_script(script, tmp_path, "fork")
    assert (result.returncode, result.stdout) == (0, "2\n") and "Traceback" not in result.stderr


def test_programs_and_forks_of_a_worker_end_on_sigterm():
    def exit_codes(_):
        program = subprocess.Popen(["sleep", "5"])
        program.terminate()
        if not (fork := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        return torch.tensor([program.wait(), os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])])

    module = DatasetDataModule([0], val=None, num_workers=1, train_transforms=exit_codes)
    assert [batch.tolist() for batch in module.train_dataloader()] == [[[-signal.SIGTERM] * 2]]


def test_a_busy_worker_outlasts_sigterm_but_not_terminate():
    def load():
        module = DatasetDataModule(
            [0, 99], val=None, shuffle=False, batch_size=1, num_workers=1, train_transforms=lambda n: time.sleep(n) or n
        )
        next(batches := iter(module.train_dataloader()))
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGTERM)
        worker.join(0.5)
        after_signal = worker.exitcode
        worker.terminate()
        worker.join(20)
        batches.close()
        return after_signal, worker.exitcode

    assert run_ranks(load, 1, timeout=60) == [(None, 0)]


def ranks_on(*cpus, quotas=lambda rank: {}, machine="a"):
    return [Binding(machine, frozenset(own), quotas(rank)) for rank, own in enumerate(cpus)]


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        pytest.param(ranks_on(*[range(48)] * 3), [16] * 3, id="unbound"),
        pytest.param(ranks_on(range(6), range(6, 12), range(12, 14)), [6, 6, 2], id="bound by rank"),
        pytest.param(ranks_on(range(16), range(16), range(16, 32)), [8, 8, 16], id="bound by socket"),
        pytest.param(ranks_on(*[range(40, 48)] * 4), [2] * 4, id="job in a cpuset"),
        pytest.param(ranks_on(range(8), range(8, 16), quotas=lambda _: {1: 6.5}), [3, 3], id="job's quota"),
        pytest.param(ranks_on(range(64), range(64), quotas=lambda rank: {rank: 5}), [5, 5], id="rank's quota"),
        pytest.param(ranks_on(range(8)) + ranks_on(range(8), range(8), machine="b"), [8, 4, 4], id="two machines"),
    ],
)
def test_cpus_are_divided_among_the_ranks_that_have_them(ranks, shares):
    assert [rank.share(ranks) for rank in ranks] == shares


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2 or cpu_quota() < 2, reason="needs a CPU for each of two ranks")
@pytest.mark.parametrize(("own_cpu", "workers"), [(True, 1), (False, 0)], ids=["a CPU each", "one for the job"])
@pytest.mark.parametrize("plain_loop", [False, True])
def test_bound_ranks(own_cpu, workers, plain_loop):
    class Counting(Watcher):
        def on_train_batch_start(self, *_):
            self.workers = len(multiprocessing.active_children())

    def fit():
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[own_cpu * int(os.environ["RANK"])]])
        model, module = Counting(), DatasetDataModule(Rows(8), val=None, batch_size=2)
        if plain_loop:
            torch.distributed.init_process_group("gloo")
            loader = module.train_dataloader()
            torch.distributed.barrier()
            count = loader.worker_count()
            torch.distributed.barrier()  # rank 0 holds the store
            return count
        quiet_trainer(devices=2, strategy="ddp", max_epochs=1).fit(model, module)
        return model.workers

    assert run_ranks(fit, 2, timeout=60) == [workers] * 2


def test_ranks_that_slurm_did_not_bind_keep_to_the_cpus_of_their_task():
    def count():
        torch.distributed.init_process_group("gloo")
        placement.cpu_affinity, placement.cpu_quotas = (lambda: frozenset(range(64))), dict
        placement.publish_binding()
        torch.distributed.barrier()
        unlimited = placement.auto_workers(2)
        os.environ.update(SLURM_NTASKS="2", SLURM_CPUS_PER_TASK="3")
        workers = placement.auto_workers(2)
        torch.distributed.barrier()
        return unlimited, workers

    assert run_ranks(count, 2, timeout=60) == [(16, 3)] * 2


def test_a_rank_that_loads_alone_estimates_its_share():
    def count():
        torch.distributed.init_process_group("gloo")
        placement.allowed_cpus, placement.cpu_quota = (lambda: 10), (lambda: 99)
        workers = torch.distributed.get_rank() and placement.auto_workers(2)
        torch.distributed.barrier()
        return workers

    assert run_ranks(count, 2, timeout=60) == [0, 5]


def test_a_quota_is_known_by_its_control_group(tmp_path):
    def groups(own):
        for name, text in {"proc/self/cgroup": f"0::/{own}", f"sys/fs/cgroup/{own}/cpu.max": "2 1"}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return set(cpu_quotas(tmp_path))

    job, first, second = map(groups, ("job", "job/0", "job/1"))
    assert first & second == job and first != second


@pytest.mark.parametrize(
    ("environment", "bound", "launchers", "workers"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "4"}, 6, 64, 6),
        ({"PMI_SIZE": "4"}, 16, 32, 8),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, 8, 8, 2),
        ({"TORCHELASTIC_RUN_ID": "a", "SLURM_NTASKS": "1", "SLURM_CPUS_PER_TASK": "24"}, 6, 24, 6),
        ({"SLURM_NTASKS": "4", "SLURM_CPUS_ON_NODE": "24"}, 6, 64, 6),
        ({"SLURM_NTASKS": "4", "SLURM_CPUS_ON_NODE": "24"}, 24, 64, 6),
        ({}, 8, 64, 2),
    ],
)
def test_ranks_that_have_not_compared_cpus_go_by_their_launcher(monkeypatch, environment, bound, launchers, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else bound))
    monkeypatch.setattr(placement, "cpu_quota", lambda: 99)
    monkeypatch.setattr(placement, "process_group_rank", lambda: (1, 4))
    os.environ.update(environment)
    assert placement.auto_workers(4) == workers


def test_every_module_imports_and_every_kind_loads_without_what_windows_lacks(tmp_path):
    def load():
        import aiohttp  # noqa: F401  (it would look for Windows' certificates)

        import tests.kinds

        expected = [planned(make(kind, tmp_path, num_workers=0)) for kind in KINDS]  # imports the other libraries
        for name in [name for name in sys.modules if name.startswith("lightning_data_kit")]:
            del sys.modules[name]
        sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "win32", None, None
        del multiprocessing.reduction.DupFd, signal.pthread_sigmask, signal.siginterrupt
        del os.pread, os.preadv, os.pwrite, os.pwritev, os.getuid, os.sched_getaffinity, os.posix_fadvise
        tests.kinds.ldk = package = importlib.import_module("lightning_data_kit")
        for module in pkgutil.walk_packages(package.__path__, "lightning_data_kit."):
            importlib.import_module(module.name)
        os.environ["LDK_CACHE_DIR"] = str(tmp_path / "fresh")
        return [planned(make(kind, tmp_path, num_workers=0)) for kind in KINDS] == expected

    write_data(tmp_path)
    assert run_ranks(load, 1) == [True]
