"""Elastic torchrun gains a node and loses it again. `make release-clusters` runs this.

torchrun looks up the name of its host, which the network guard allows only where that name is localhost.
"""

import pytest

from tests.clusters.jobs import ALL_ONCE, STEPS_IN_AN_EPOCH, free_port, job, kill, starts_in, wait_for


@pytest.mark.timeout(900)
def test_every_sample_is_trained_on_once_while_the_world_size_changes(tmp_path):
    log, folder, port = tmp_path / "log", tmp_path / "run", free_port()

    def node(is_host):
        torchrun = ["-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=5"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=points"]
        torchrun += ["--local-addr=127.0.0.1", f"--rdzv-conf=is_host={is_host},last_call_timeout=2"]
        example = ["-m", "examples.clusters.elastic", folder, "--pause=0.8"]
        return job(log, *torchrun, *example, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

    def has_saved_on(ranks):
        starts = starts_in(log.read_text())
        steps = [int(path.stem.rpartition("=")[2]) for path in folder.glob("*step=*[0-9].ckpt")]
        return starts and starts[-1][1] == ranks and max(steps, default=0) > starts[-1][0] + 7

    with node(is_host=True) as first:
        wait_for(lambda: (folder / "last.ckpt").exists(), first)
        with node(is_host=False) as second:
            wait_for(lambda: has_saved_on(2), first)
            kill(second)
        assert first.wait(400) == 0
    steps, ranks = zip(*starts_in(log.read_text()), strict=True)
    assert ranks == (1, 2, 1)
    assert steps[0] < steps[1] < steps[2] and steps[1] % STEPS_IN_AN_EPOCH and steps[2] % STEPS_IN_AN_EPOCH
    assert ALL_ONCE in log.read_text()
