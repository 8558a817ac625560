"""Finds a launch's first error. The other ranks fail in its wake, and the script's status is whatever came last.

A rank that raises or exits says so in its report. One that is killed cannot, but its launcher says so in the log.
Any Python also leaves the exception that has ended it. That may be a helper's, which the script has tolerated, so it
only explains a failure that something else shows.

A Python that leaves by `os._exit`, or a plain `multiprocessing.Process`, leaves no exception, so the log's last
traceback stands in. A tolerated helper can be named by mistake if the script exits with 1 within a minute.
"""

from __future__ import annotations

import dataclasses
import math
import re
import signal
from collections.abc import Sequence

from bridge_client._protocol.files import ExitRecord, Uncaught
from host_agent.core.records import Failure, Fault
from host_agent.scheduler import srun_lines
from host_agent.scheduler.srun_lines import OUT_OF_MEMORY, Ended

_FATAL = {128 + getattr(signal, f"SIG{name}") for name in ("KILL", "SEGV", "ABRT", "BUS", "FPE", "ILL", "TRAP", "SYS")}
# srun does not say so itself where the site polls for memory, or where the process was no task.
_MEMORY = re.compile(r"error: .*(exceeded (virtual )?memory limit|Detected \d+ oom.kill)")
# What a rank raises when another has gone.
_IN_THE_WAKE = re.compile(
    r"^(?=RuntimeError|torch\.|bridge_client\.)(?!.*(EADDRINUSE|ddress already in use))"
    r".*(RankFailed|rank \d+ failed with|Connection (reset|closed)"
    r"|Broken pipe|Dist(Network|Store)Error|ncclRemoteError|remote process exited|communicator was aborted"
    r"|[Ff]ailed to recv|/gloo/)",
    re.DOTALL,
)
# What a launcher raises for its child, and what a signal from outside becomes.
_NO_ERROR = re.compile(r"ChildFailedError|Process(Raised|Exited)Exception|SignalException|KeyboardInterrupt")
# With `srun --label`, and PyTorch's prefix.
_PREFIX = re.compile(r"(?: *\d+: )?(?:\[rank(\d+)\]: ?)?")
_SLURMS = re.compile(r"(\[\S+\] )?(srun|slurmstepd\S*|error|bridge-agent|requeue-bridge):|\s*$|\[rank\d+\]:\[W")
_LOGGED = re.compile(r"\[?[IWE]\d{3,4} ")
# Python's own are 1 and 120, and those above are a shell's.
_CHOSEN_STATUSES = range(2, 120)
_LINES_AFTER = 3
# Their messages go on for so many lines, and NCCL's end with the cause.
_LONG_MESSAGE, _MORE_LINES = re.compile("CUDA error|NCCL error"), 5
_CLOCKS_DIFFER_SECONDS = 1.0
# From a process's exit until its peers have failed; and from then until the launchers have ended the script.
_WAKE_SECONDS, _ENDING_SECONDS = 10.0, 60.0
_TERMINATED = 128 + signal.SIGTERM


def find(
    reports: Sequence[ExitRecord],
    output: str,
    status: int | None,
    since: float,
    uncaught: Sequence[Uncaught] = (),
    now: float = 0.0,
) -> Failure | None:
    """`status` is None where the launch was still running. The script has dealt with errors from before `since`."""
    told = [one for one in reports if one.error or one.status is not None]
    told = sorted(
        (one for one in told if one.failed_at >= since - _CLOCKS_DIFFER_SECONDS), key=lambda one: one.failed_at
    )
    own = [one for one in told if not (_IN_THE_WAKE.search(one.error) or _NO_ERROR.search(one.error))]
    if not status and own and not (own[0].is_fatal or own[0].status):
        # The script may have caught it.
        own = []
    silent = [one for one in reports if one.in_loop and not one.error and one.status is None]
    ended = None if status is None else _ended(output, reports)
    if ended is None and status and status in _FATAL:
        ended = Ended(status, *((silent[0].rank, silent[0].node) if len(silent) == 1 else ()))
    was_killed = ended is not None and ended.status in (*_FATAL, OUT_OF_MEMORY)
    chosen = ended.status if ended else status
    may_be_caught = own and not own[0].is_fatal and own[0].status is None and "ProcessRaisedException" not in output
    if may_be_caught and chosen and chosen in _CHOSEN_STATUSES:
        # As after `except Exception: os._exit(3)`.
        return _exit(chosen, own[0].rank, own[0].node, own[0].step)
    if own and (own[0].is_fatal or own[0].status is not None or not was_killed or silent or len(told) > 1):
        return _reported(own[0], own)
    if status is None or srun_lines.was_cancelled(output):
        return None
    if ended and was_killed and status == 0 and reports and all(one.has_exited for one in reports):
        # Some other step, such as one that watched the GPUs.
        return None
    raised = _traceback(output) if chosen == 1 else None
    # Behind a status of 0, only the log can show that the script has not got over them.
    last = _last_errors(uncaught, since, now if status or was_killed else math.inf, raised[0] if raised else "")
    causes = _causes(last)
    if causes and (chosen in (1, _TERMINATED) or (ended and was_killed and _explains(causes[0], ended, output))):
        first = _uncaught(causes[0], causes, ended)
        # Whether that status hides a failure depends on its kind, so a kill stays one.
        return dataclasses.replace(first, fault=Fault.SIGNAL) if was_killed and not status else first
    # A script that goes on after a step has failed may end with a status of its own.
    if ended and was_killed and (silent or status in (0, 1) or status > 128):
        how = OUT_OF_MEMORY if ended.status == 128 + signal.SIGKILL and _MEMORY.search(output) else ended.status
        return Failure("", Fault.SIGNAL, _how(how, output), ended.rank, ended.node)
    if (
        ended
        and ended.status < 128
        and not was_killed
        and (ended.status > 1 or ended.rank in [one.rank for one in silent])
    ):
        return _exit(ended.status, ended.rank, ended.node)
    wake = [one for one in told if _IN_THE_WAKE.search(one.error)]
    if silent and (wake or status == 0):
        return Failure("", Fault.SIGNAL, "it died without a word", silent[0].rank, silent[0].node)
    # The log may add a process that has left nothing, but not one that has just been ruled out.
    if raised and not (wake and _IN_THE_WAKE.search(raised[0])) and not (last and _is_among(raised[0], uncaught)):
        text, rank = raised
        there = ended if ended and rank in (None, ended.rank) else Ended(1, rank)
        return Failure("", Fault.EXCEPTION, " ".join(text.split("\n")), there.rank, there.node)
    if wake and (status or wake[0].is_fatal):
        return _reported(wake[0], wake)
    followed = [one for one in last if _is_second_hand(one)]
    if not (followed and chosen in (1, _TERMINATED)):
        return None
    if ended and ended.status == 1 and all(one.rank not in (None, ended.rank) for one in followed):
        # Nothing says that this was deliberate.
        return Failure("", Fault.EXCEPTION, "it exited with status 1", ended.rank, ended.node)
    return _uncaught(followed[0], followed, ended)


def _last_errors(uncaught: Sequence[Uncaught], since: float, now: float, logged: str) -> list[Uncaught]:
    """Those with which the launch has ended, the earliest first. `logged` is the error at the end of the log."""
    errors = [one for one in uncaught if not _NO_ERROR.search(one.error)]
    # A script that starts another process has got over what came before.
    went_on = max([since - _CLOCKS_DIFFER_SECONDS, *(one.began_at for one in errors)])
    errors = sorted((one for one in errors if one.ended_at >= went_on), key=lambda one: one.failed_at)
    return errors if any(one.ended_at >= now - _ENDING_SECONDS for one in errors) or _is_among(logged, errors) else []


def _is_among(logged: str, errors: Sequence[Uncaught]) -> bool:
    return bool(logged) and any(" ".join(logged.partition("\n")[0].split()) in one.error for one in errors)


def _is_second_hand(one: Uncaught) -> bool:
    return any(_IN_THE_WAKE.search(text) or "CalledProcessError" in text for text in (one.error, one.cause))


def _causes(errors: Sequence[Uncaught]) -> list[Uncaught]:
    """Without those in another's wake, and those of helpers."""
    own = [one for one in errors if not _is_second_hand(one)]
    if members := [one for one in own if one.in_group]:
        return members
    # A helper has the rank of the process that started it, and that has outlived it.
    latest = {(one.node, one.rank): one for one in own}
    end = max((one.failed_at for one in errors), default=0.0)
    return [one for one in own if latest[one.node, one.rank] is one and one.ended_at >= end - _WAKE_SECONDS]


def _explains(first: Uncaught, kill: Ended, output: str) -> bool:
    """A rank may crash in its exit; NCCL and JAX abort its peers, and Lightning kills them."""
    if kill.status == 128 + signal.SIGABRT and first.rank is not None:
        return True
    by_lightning = re.search(r"Child process with PID \d+ terminated with code 1\b", output)
    return bool(by_lightning) or (first.in_group and kill.rank == first.rank)


def _uncaught(first: Uncaught, others: Sequence[Uncaught], ended: Ended | None) -> Failure:
    # A container may hide the task's number.
    rank = ended.rank if first.rank is None and ended and ended.node == first.node else first.rank
    shared = any(one.error == first.error and one.node != first.node for one in others)
    return Failure("", Fault.EXCEPTION, first.error, rank, first.node, shared=shared)


def _reported(first: ExitRecord, all_told: Sequence[ExitRecord]) -> Failure:
    if first.status is not None:
        return _exit(first.status, first.rank, first.node, first.step)
    shared = any((one.error, one.step) == (first.error, first.step) and one.node != first.node for one in all_told)
    return Failure("", Fault.EXCEPTION, first.error, first.rank, first.node, first.step, shared=shared)


def _exit(status: int, rank: int | None, node: str, step: int | None = None) -> Failure:
    return Failure("", Fault.EXIT, f"it exited with status {status}", rank, node, step, status=status)


def _how(status: int, output: str) -> str:
    if status == OUT_OF_MEMORY:
        return "it was killed, out of memory"
    # A thread of PyTorch's that meets an error of the GPU aborts the process, and then only the log says whose it is.
    thrown = re.findall(r"what\(\): .*?(CUDA error: .{1,200})", output) if status == 128 + signal.SIGABRT else []
    return ": ".join([f"it was killed by {signal.Signals(status - 128).name}", *thrown[:1]])


def _ended(output: str, reports: Sequence[ExitRecord]) -> Ended | None:
    """torchrun, Lightning and `spawn` know their own children better than srun does."""
    by_pid = {one.pid: one for one in reports}
    causes = re.findall(r"Root Cause.*\n(?:.*\n){1,3}.*rank *: (\d+).*\n.*exitcode *: (-?\d+)", output)
    children = re.findall(r"Child process with PID (\d+) terminated with code (-\d+)", output)
    spawned = re.findall(r"process (\d+) terminated with signal (SIG\w+)", output)
    found = [(int(rank), int(code)) for rank, code in causes]
    found += [(by_pid[int(pid)].rank, int(code)) for pid, code in children if int(pid) in by_pid]
    found += [(int(rank), -signal.Signals[name]) for rank, name in spawned if name in signal.Signals.__members__]
    tasks = srun_lines.ended_tasks(output)
    if any(one.status == OUT_OF_MEMORY for one in tasks) or not found:
        return next((one for one in tasks if one.status in (*_FATAL, OUT_OF_MEMORY)), tasks[0] if tasks else None)
    rank, code = next((one for one in found if 128 - one[1] in _FATAL), found[-1])
    hosts = [one.node for one in reports if one.rank == rank] + re.findall(rf"host *: (\S+)\n.*rank *: {rank} ", output)
    return Ended(code if code >= 0 else 128 - code, rank, "".join(hosts[:1]))


def _traceback(output: str) -> tuple[str, int | None] | None:
    """For a Python that failed before it had a client, or has none: the last error, unless the log goes on after it."""
    found: list[tuple[str, int | None]] = []
    under_way: set[str | None] = set()
    after, more, whose = 0.0, 0, None
    for line in output.splitlines()[-2000:]:
        prefix = _PREFIX.match(line)
        assert prefix
        text = line[prefix.end() :]
        if text.endswith("Traceback (most recent call last):"):
            under_way.add(prefix[1])
            more *= prefix[1] != whose
        elif more and prefix[1] == whose and not (_SLURMS.match(text) or _LOGGED.match(text)):
            found[-1], more = (f"{found[-1][0]}\n{text[:300]}", found[-1][1]), more - 1
        elif prefix[1] in under_way and re.match(r"[\w.]+(: |:?$)", text) and not _SLURMS.match(text):
            under_way.remove(prefix[1])
            found += [] if _NO_ERROR.search(text) else [(text[:300], int(prefix[1]) if prefix[1] else None)]
            more, whose = _MORE_LINES * bool(_LONG_MESSAGE.search(text) and not _NO_ERROR.search(text)), prefix[1]
            # torchrun goes on with a table.
            after = -float("inf") if "ChildFailedError" in text else 0
        else:
            more *= prefix[1] != whose
            after += not (prefix[1] or _SLURMS.match(text))
    own = [one for one in found if not _IN_THE_WAKE.search(one[0])]
    return (own or found)[-1] if found and after <= _LINES_AFTER else None
