"""Each fault acts on a running trial, and returns once it is over. False says that it found no target."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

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
    node = trial.draw.choice(nodes)
    trial.cluster.fail_node(node)
    trial.cluster.revive_node(node)
    return True


def full_disk(trial):
    """The checkpoints' disk is full when a warning comes, and until that attempt ends."""
    filler, agents = trial.disk / "filler", trial.agents()
    with contextlib.suppress(OSError), open(filler, "wb", buffering=0) as file:
        while file.write(bytes(1024)):
            pass
    warned = _send(trial, agents, signal.SIGUSR1)
    until(lambda: not set(agents) & set(trial.agents()), 180, lambda: trial.job.log)
    filler.unlink()
    return warned


# After these, the run must go on by itself.
CONTINUED = (
    *(warning, repeated_warnings, warning_to_one_rank, preemption, frozen_agent, controller_away, node_failure),
    *(full_disk, exception, sigkill_of_a_rank, sigsegv_of_a_rank, hang, frozen_rank, bad_node),
)
ALL = (*CONTINUED, scancel, sigkill_of_the_agent)
