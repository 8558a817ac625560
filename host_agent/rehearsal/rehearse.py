"""`bridge-agent rehearse`: the real agent, socket and client, with a stand-in for Slurm."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bridge_client._protocol import traces
from bridge_client._protocol.fingerprints import is_an_evaluation
from host_agent import errors, log
from host_agent.core.records import seconds
from host_agent.ledger import jsonl, places
from host_agent.rehearsal import control, notes, report
from host_agent.rehearsal.comparison import Comparison
from host_agent.rehearsal.scheduler import Rehearsal
from host_agent.runtime.attempt import run_attempt, state_errors
from host_agent.settings import Settings

# A loop that has called, and has not begun to train by then, is stopped all the same.
_CLIENT_SECONDS = 300.0


def rehearse(settings: Settings, command: Sequence[str], stop_after: float, finish: bool, compare: int) -> int:
    """Stop the command once and restart it. Returns 0 if it saved and resumed, and `compare` steps then agreed."""
    run_id = settings.run_id or f"rehearsal-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    with state_errors(settings):
        state_dir = places.choose(places.given(settings.state_dir), [f"runs/{run_id}"])
    settings = dataclasses.replace(settings, run_id=run_id, via="requeue", state_dir=str(state_dir))
    scheduler, status, count = Rehearsal(), errors.REQUEUED, 0
    comparison, is_traced = None, False
    while status == errors.REQUEUED and (finish or count < 2):
        count += 1
        # A resumed start that is compared ends by itself.
        stops = stop_after and (count == 1 or not (finish or is_traced))
        role = traces.UNDISTURBED if count == 1 else traces.RESUMED
        asked = str(traces.Request(role, compare)) if compare and count <= 2 else ""
        with _stopper(settings, state_dir, run_id, stop_after, bool(compare)) if stops else contextlib.nullcontext():
            before = scheduler.job().restarts
            status = run_attempt(dataclasses.replace(settings, compare=asked), scheduler, command)
        goes_on = scheduler.job().restarts > before
        is_traced = is_traced or notes.folder_of(state_dir, run_id).exists()
        if compare and count == 2:
            comparison = _compare(state_dir, run_id, compare)
            # Before the run goes on, so that what the script writes in the control cannot replace its results.
            if goes_on and (request := comparison.control_request()):
                comparison.control, ended = control.run(settings, scheduler, command, request)
                status = ended or status
        if not goes_on:
            break
    if not (stop_after or compare):
        return status
    run = jsonl.load(state_dir, run_id)
    verdict = report.of(run, count, bool(compare))
    if comparison is not None:
        verdict = report.COMPARED if comparison.report() and verdict else None
    if verdict and status in (0, errors.REQUEUED):
        log.say(f"rehearsal passed. Checked: {verdict.checked}. Not checked: {verdict.unchecked}")
        return 0
    log.say("rehearsal FAILED")
    return 1 if status in (0, errors.REQUEUED) or (status == errors.UNFINISHED and not run.stages) else status


def _compare(state_dir: Path, run_id: str, steps: int) -> Comparison:
    """The two latest attempts."""
    folder, last = notes.folder_of(state_dir, run_id), jsonl.load(state_dir, run_id).attempts[-1]
    return Comparison(notes.take(folder / str(last.number - 1)), notes.take(folder / str(last.number)), steps)


@contextlib.contextmanager
def _stopper(settings: Settings, state_dir: Path, run_id: str, stop_after: float, compares: bool) -> Iterator[None]:
    """Sends the agent its warning signal once the workload has trained for a while."""
    over = threading.Event()
    earlier = len(jsonl.load(state_dir, run_id).attempts)

    def time_left() -> float | None:
        """None until the workload is at work."""
        run = jsonl.load(state_dir, run_id)
        begun, now = run.attempts[earlier:], time.time()
        records = [record for one in begun for record in (*one.training.values(), one.checkpoint) if record]
        # A loop announces itself long before it trains; a shell script's first call is all there is.
        called = (
            not one.client.loop or now > seconds(one.client.time) + _CLIENT_SECONDS for one in begun if one.client
        )
        if any(called) or not all(is_an_evaluation(one.stage) for one in records) or (begun and settings.notify_signal):
            return stop_after
        # A short evaluation may come before the training that is to be tried.
        is_long = (run.stage(one.stage).cut_off_in and now > seconds(one.time) + stop_after for one in records)
        return 0.0 if any(is_long) and not compares else None

    def stop() -> None:
        while (left := time_left()) is None and not over.wait(0.1):
            pass
        if not over.wait(left):
            os.kill(os.getpid(), settings.warning_signal)

    thread = threading.Thread(target=stop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
