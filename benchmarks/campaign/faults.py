"""Each fault acts on a running trial, and returns once it is over. False says that it found no target."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

from bridge_client._protocol.checkpoints import PARTIAL
from tests.rig.wait import until


def _send(trial, pids, number):
    if not pids:
        return False
    with contextlib.suppress(ProcessLookupError):
        os.kill(trial.draw.choice(pids), number)
    return True


def _listening(trial):
    found = []
    for pid in trial.ranks():
        with contextlib.suppress(OSError):
            caught = int(re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1], 16)
            found += [pid] * (caught >> (signal.SIGUSR1 - 1) & 1)
    return found


def warning(trial):
    """To the agent, to the tasks, or to both."""
    scope = trial.draw.choice([["--batch"], ["--full"]] + [[]] * bool(trial.ranks()))
    return not trial.cluster.run("scancel", "--signal=USR1", *scope, trial.job.id, check=False).returncode


def repeated_warnings(trial):
    targets = trial.agents() + trial.ranks()
    _send(trial, trial.agents(), signal.SIGUSR1)
    for _ in range(8):
        _send(trial, targets, signal.SIGUSR1)
        time.sleep(trial.draw.uniform(0, 0.2))
    return bool(targets)


def warning_to_one_rank(trial):
    """One that is still importing dies of it."""
    return _send(trial, trial.ranks(), signal.SIGUSR1)


def preemption(trial):
    trial.cluster.preempt().wait_end()
    return True


def scancel(trial):
    """Half of them race with a requeue."""
    if trial.draw.random() < 0.5:
        _send(trial, trial.agents(), signal.SIGUSR1)
        time.sleep(trial.draw.uniform(0, 2))
    # By name, which also reaches a follow-up that is already queued.
    trial.cluster.run("scancel", f"--name={trial.name}")
    trial.cancelled_at = time.time()
    return True


def _has_trained(trial):
    """A crash before that is meant to end the run."""
    return bool(trial.job.ledger("checkpoint"))


def _send_to_a_rank(trial, number):
    return _has_trained(trial) and _send(trial, trial.ranks(), number)


def _flag(trial, name):
    (flag := trial.folder / name).touch()
    until(lambda: not flag.exists(), 300, lambda: trial.job.log)
    return True


def sigkill_of_a_rank(trial):
    return _send_to_a_rank(trial, signal.SIGKILL)


def sigsegv_of_a_rank(trial):
    return _send_to_a_rank(trial, signal.SIGSEGV)


def frozen_rank(trial):
    return _send_to_a_rank(trial, signal.SIGSTOP)


def exception(trial):
    return _has_trained(trial) and _flag(trial, "exception")


def hang(trial):
    return _flag(trial, "hang")


def bad_node(trial):
    """Each step there fails, from now on. It needs a spare node, so it comes first, and only to the plain loop."""
    until(lambda: _has_trained(trial), 300, lambda: trial.job.log)
    (trial.folder / f"bad-{trial.job.record()['BatchHost']}").touch()
    until(trial.job.outcomes, 300, lambda: trial.job.log)
    return True


def sigkill_of_the_agent(trial):
    trial.agent_was_killed = True
    return _send(trial, trial.agents(), signal.SIGKILL)


def frozen_agent(trial):
    """A rank is warned meanwhile."""
    agents, ranks = trial.agents(), _listening(trial)
    if not (ranks and _send(trial, agents, signal.SIGSTOP)):
        return False
    _send(trial, ranks, signal.SIGUSR1)
    time.sleep(trial.draw.uniform(1, 25))
    return _send(trial, agents, signal.SIGCONT)


def controller_away(trial):
    """The agent is warned meanwhile."""
    trial.cluster.stop_controller()
    warned = _send(trial, trial.agents(), signal.SIGUSR1)
    time.sleep(trial.draw.uniform(1, 20))
    trial.cluster.start_controller()
    return warned


def node_failure(trial):
    nodes = trial.cluster.nodes if trial.workload == "ddp" else [trial.job.record()["BatchHost"]]
    # Under --no-kill, Slurm would let the job run on without its script, and so without an agent.
    node = trial.draw.choice(nodes[-1:] if trial.no_kill else nodes)
    trial.cluster.fail_node(node)
    trial.cluster.revive_node(node)
    return True


def _fill(disk):
    """Without writing, which the throttle would slow."""
    with open(filler := disk / "filler", "ab") as file:
        for size in (1 << 20, 1 << 15, 1 << 10):
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
    return filler


def full_disk(trial):
    """The checkpoints' disk is full when a warning comes, and until that attempt ends."""
    agents, filler = trial.agents(), _fill(trial.disk)
    warned = _send(trial, agents, signal.SIGUSR1)
    until(lambda: not set(agents) & set(trial.agents()), 180, lambda: trial.job.log)
    filler.unlink()
    return warned


def _in_mid_write(trial):
    """Wait until a background save that has an older checkpoint before it has begun to write. Returns its folder."""
    until(lambda: any("stall_seconds" in one for one in trial.job.ledger("checkpoint")), 120, "a background save")

    def being_written():
        # Folders come and go meanwhile.
        with contextlib.suppress(OSError):
            return {path.parent for path in trial.disk.glob(f"**/{PARTIAL}*/{PARTIAL}*")}
        return set()

    earlier = being_written()
    partial = until(lambda: being_written() - earlier, 120, lambda: f"a write to begin\n{trial.job.log}").pop()
    trial.saved_step = trial.job.ledger("checkpoint")[-1]["step"]
    time.sleep(trial.draw.uniform(0, 0.3))
    return partial


def sigkill_in_mid_write(trial):
    return _in_mid_write(trial) and sigkill_of_a_rank(trial)


def exception_in_mid_write(trial):
    return _in_mid_write(trial) and exception(trial)


def warning_in_mid_write(trial):
    """To the agent and a rank, which so hears of it before the write has ended."""
    return _in_mid_write(trial) and warning_to_one_rank(trial) and _send(trial, trial.agents(), signal.SIGUSR1)


def full_disk_in_mid_write(trial):
    """It fills under that write, and again for the stop that follows."""
    partial = _in_mid_write(trial)
    _fill(trial.disk)
    until(lambda: not partial.exists(), 120, lambda: f"the write to end\n{trial.job.log}")
    return full_disk(trial)


def node_failure_in_mid_write(trial):
    return _in_mid_write(trial) and node_failure(trial)


# The plain loop has no tensors, so it has nothing to write in the background.
IN_MID_WRITE = (
    *(sigkill_in_mid_write, exception_in_mid_write, warning_in_mid_write),
    *(full_disk_in_mid_write, node_failure_in_mid_write),
)
# After these, the run must go on by itself.
CONTINUED = (
    *(warning, repeated_warnings, warning_to_one_rank, preemption, frozen_agent, controller_away, node_failure),
    *(full_disk, exception, sigkill_of_a_rank, sigsegv_of_a_rank, hang, frozen_rank, bad_node),
    *IN_MID_WRITE,
)
ALL = (*CONTINUED, scancel, sigkill_of_the_agent)
BY_WORKLOAD = {
    "loop": [fault for fault in ALL if fault not in IN_MID_WRITE],
    "ddp": [fault for fault in ALL if fault is not bad_node],
    "resumable": IN_MID_WRITE,
}
