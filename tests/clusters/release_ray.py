"""Ray Train loses a worker. `make release-clusters` runs this.

Ray probes cloud metadata addresses when it starts, even with usage statistics off. So this runs only in a network
namespace that has nothing but loopback, and nothing here imports Ray.
"""

import re
import socket

import pytest

from tests import network_guard
from tests.clusters.jobs import ALL_ONCE, STEPS_IN_AN_EPOCH, job, starts_in, wait_for

RAYS_PROBES = {"169.254.169.254", "metadata.google.internal"}  # the guard refuses these like any other


@pytest.fixture(autouse=True)
def cut_off():
    if (interfaces := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        pytest.fail(f"Ray runs only where loopback is the one interface, not with {interfaces}: make release-clusters")


@pytest.mark.timeout(1200)
def test_every_sample_is_trained_on_once_when_a_worker_is_killed(tmp_path):
    log, folder = tmp_path / "log", tmp_path / "run"
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_ADDRESS": "local", "HOME": str(tmp_path)}
    settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # one node, at 127.0.0.1
    settings |= {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300"}
    with job(log, "-m", "examples.clusters.ray_train", folder, "--pause=0.3", **settings) as driver:
        wait_for(lambda: len(list(folder.glob("points/checkpoint_*/checkpoint.ckpt"))) > 1, driver)
        pid = int(re.search(r"pid=(\d+)\) world_rank=1", log.read_text())[1])
        (worker,) = [process for process in driver.children(recursive=True) if process.pid == pid]
        worker.kill()
        assert driver.wait(600) == 0
    first, (step, ranks) = dict.fromkeys(starts_in(log.read_text()))  # Ray repeats lines
    assert first == (0, 2) and ranks == 2 and step % STEPS_IN_AN_EPOCH
    assert ALL_ONCE in log.read_text()
    assert set(network_guard.take_attempts()) <= RAYS_PROBES
