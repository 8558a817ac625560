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
from host_agent import errors, log
from host_agent.commands import history
from host_agent.core.records import Outcome
from host_agent.core.run import Run
from host_agent.ledger import jsonl, places
from host_agent.rehearsal import control, notes
from host_agent.rehearsal.comparison import Comparison
from host_agent.rehearsal.scheduler import Rehearsal
from host_agent.runtime.attempt import run_attempt, state_errors
from host_agent.settings import Settings, format_duration

# With no client by then, the rehearsal has its answer.
_CLIENT_SECONDS = 300.0


def rehearse(settings: Settings, command: Sequence[str], stop_after: float, finish: bool, compare: int = 0) -> int:
    """Stop the command once and restart it. Returns 0 if it saved and resumed, and `compare` steps then agreed."""
    run_id = settings.run_id or f"rehearsal-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    with state_errors(settings):
        state_dir = places.choose(places.given(settings.state_dir), [f"runs/{run_id}"])
    settings = dataclasses.replace(settings, run_id=run_id, via="requeue", state_dir=str(state_dir))
    scheduler, status, count = Rehearsal(), errors.REQUEUED, 0
    comparison = None
    while status == errors.REQUEUED and (finish or count < 2):
        count += 1
        # A resumed start that is compared ends by itself.
        stops = stop_after and (count == 1 or not (finish or compare))
        role = traces.UNDISTURBED if count == 1 else traces.RESUMED
        asked = str(traces.Request(role, compare)) if compare and count <= 2 else ""
        with _stopper(settings, state_dir, run_id, stop_after) if stops else contextlib.nullcontext():
            before = scheduler.job().restarts
            status = run_attempt(dataclasses.replace(settings, compare=asked), scheduler, command)
        goes_on = scheduler.job().restarts > before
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
    passed = _report(run, count, bool(compare)) and status in (0, errors.REQUEUED)
    if comparison is not None:
        passed &= comparison.report()
    elif passed:
        log.say("the step numbers meet; --compare would also check the batches, losses, weights and attributes")
    log.say(f"rehearsal {'passed' if passed else 'FAILED'}")
    if passed:
        return 0
    return 1 if compare and status == errors.REQUEUED else status or 1


def _compare(state_dir: Path, run_id: str, steps: int) -> Comparison:
    """The two latest attempts."""
    folder, last = (
        places.checkpoint_folder(state_dir, run_id) / traces.FOLDER,
        jsonl.load(state_dir, run_id).attempts[-1],
    )
    return Comparison(notes.take(folder / str(last.number - 1)), notes.take(folder / str(last.number)), steps)


@contextlib.contextmanager
def _stopper(settings: Settings, state_dir: Path, run_id: str, stop_after: float) -> Iterator[None]:
    """Sends the agent its warning signal once the workload has trained for a while."""
    over = threading.Event()
    earlier = len(jsonl.load(state_dir, run_id).attempts)

    def ready() -> bool:
        begun = jsonl.load(state_dir, run_id).attempts[earlier:]
        # A loop announces itself long before it trains; a shell script's first call is all there is.
        called = any(attempt.training or (attempt.client and not attempt.client.loop) for attempt in begun)
        return called or bool(begun and settings.notify_signal)

    def stop() -> None:
        deadline = time.monotonic() + _CLIENT_SECONDS
        while not ready() and time.monotonic() < deadline and not over.wait(0.1):
            pass
        if not over.wait(stop_after):
            os.kill(os.getpid(), settings.warning_signal)

    thread = threading.Thread(target=stop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _report(run: Run, count: int, compares: bool) -> bool:
    first, *later = history.attempts(run)[-count:]
    began = run.whole_attempts()[-count]
    if began.outcome is Outcome.NOT_STARTED:
        return False
    if not later:
        if run.attempts[-1].client is None:
            log.say("no client connected; run `bridge-requeue status` in the command to see why")
        elif run.attempts[-1].outcome is Outcome.FINISHED:
            log.say("the command finished before it was stopped; lower --stop-after, or train for longer")
        return False
    if first["checkpoint"] is None:
        log.say("the command was restarted, but recorded no checkpoint; whether it resumed, only its own output shows")
        return first["stopped_by"] is not None and began.client is None
    took = "" if first["save_seconds"] is None else f" in {format_duration(first['save_seconds'])}"
    log.say(f"saved at step {first['last_step']}{took}: {first['checkpoint']}")
    # The restart may first have loaded fits that had finished.
    trainings = run.whole_attempts()[1 - count].training
    of_the_stage = trainings.get(began.checkpoint.stage) if began.checkpoint else None
    resumed = of_the_stage.step if of_the_stage else None if compares else later[0]["first_step"]
    if resumed is None:
        # A start that is compared may be over before it has reported, and the comparison names its steps.
        if not compares:
            log.say("restarted; the command does not report the step at which it resumed")
        return True
    log.say(f"resumed at step {resumed}, {format_duration(first['lost_seconds'])} after the last step")
    return first["last_step"] in (None, resumed)
