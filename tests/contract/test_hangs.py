"""One of two ranks blocks while the other waits for it, under the default limits."""

import concurrent.futures
import os
import signal
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.contract.acts import on_ranks, undisturbed
from tests.contract.scripts import ADAPTERS, Script
from tests.rig.selection import full_except


@pytest.mark.parametrize("run", full_except(ADAPTERS, ADAPTERS[-1]))
def test_a_deadlock_is_named_long_before_the_usual_limit(agent, tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    undisturbed(run, steps=1)

    def block(*_):
        if dist.get_rank() == 1:
            signal.signal(signal.SIGUSR2, lambda *_: released.set())
            Path("blocked").write_text(str(os.getpid()))
            released.wait()
        dist.barrier()

    def release():
        try:
            agent.wait_for("nothing is ended", timeout=120)
        finally:
            os.kill(int(Path("blocked").read_text()), signal.SIGUSR2)

    released = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waited = pool.submit(release)
        outcomes = on_ranks(2, tmp_path, lambda _: len(run(Script(before={6: block}))))
    waited.result()
    assert outcomes == [3, 3]
    assert "(ranks wait in a collective for one that is deadlocked); rank 1 on" in agent.log, agent.log
