"""The `bridge-requeue` command. It uses argparse, because an image may lack click."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from bridge_client import __version__
from bridge_client._protocol import checkpoints, environment
from bridge_client._protocol.checkpoints import Checkpoint
from bridge_client._protocol.errors import BridgeError, Unreachable
from bridge_client._protocol.fingerprints import digest
from bridge_client._protocol.text import printable, say
from bridge_client._storage import mounts
from bridge_client._transport import calls

YES, NO, USAGE, NO_AGENT = 0, 1, 2, 69
_ONCE = "bridge-requeue once NAME -- COMMAND"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{message}; see `bridge-requeue --help`")
        sys.exit(USAGE)


def _step(value: str) -> int:
    if not (value.strip().isdecimal() and len(value) < 19):
        raise argparse.ArgumentTypeError(f"{value[:40]!r} is not a step; give a whole number, 0 or more")
    return int(value)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="bridge-requeue",
        description="With no action, ask the agent to continue this job in another attempt.",
        epilog="Example, in a shell loop:\n"
        "  if bridge-requeue due; then save state.bin; bridge-requeue --checkpoint state.bin --step 7; exit 75; fi\n\n"
        "Exit status: 0 accepted, or due; 1 refused, or not due; 2 usage; 69 no agent.\n\n"
        f"{_ONCE}\n  runs COMMAND, unless it has already ended with status 0 in this run, with the same arguments.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "action",
        nargs="?",
        choices=["due", "save-due", "status", "record"],
        help="due: whether to stop now; save-due: whether to save and carry on; status: what works here; "
        "record: note a checkpoint and carry on",
    )
    parser.add_argument("--checkpoint", metavar="PATH", help="a checkpoint that is completely written")
    parser.add_argument("--step", metavar="N", type=_step, help="how far the work has come")
    parser.add_argument("--final", action="store_true", help="with record: the stage is finished")
    parser.add_argument("--note", default="", help="text to keep with the checkpoint")
    parser.add_argument("--stage", help="the default is $REQUEUE_BRIDGE_STAGE")
    parser.add_argument("--json", action="store_true", help="with status: for scripts")
    parser.add_argument("--version", action="version", version=f"bridge-requeue {__version__}")
    options = parser.parse_args(argv)
    if options.action == "record" and not options.checkpoint:
        parser.error("record needs --checkpoint")
    if options.final and options.action != "record":
        parser.error("--final goes with record")
    if options.action in ("due", "save-due", "status") and (options.checkpoint is not None or options.step is not None):
        parser.error(f"{options.action} records nothing; use record")
    if options.checkpoint is not None:
        if not (checkpoints.is_url(options.checkpoint) or os.path.exists(options.checkpoint)):
            parser.error(f"the checkpoint {options.checkpoint!r} does not exist; write it first")
        options.checkpoint = checkpoints.locate(options.checkpoint)
    try:
        options.stage = environment.stage_name(options.stage)
        f"{options.checkpoint}{options.note}".encode()
    except ValueError as error:
        parser.error(str(error))
    return options


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["once"]:
        return _once(words[1:])
    options = _parse(words)
    if options.action == "status":
        return _status(options.stage, options.json)
    try:
        require_agent()
        if options.action == "due":
            return YES if calls.get_status(stage=options.stage).stop_due else NO
        if options.action == "save-due":
            return _save_due(options.stage)
        if options.checkpoint and mounts.dies_with_container(options.checkpoint):
            say(
                f"warning: {options.checkpoint} dies with the container; mount a folder of the shared file system there"
            )
        checkpoint = {"path": options.checkpoint, "step": options.step, "final": options.final, "note": options.note}
        if options.checkpoint and not checkpoints.is_url(options.checkpoint):
            checkpoint["fingerprint"] = checkpoints.own_fingerprint(options.checkpoint)
        if options.action == "record":
            calls.record_checkpoint(options.stage, checkpoint)
            return YES
        reply = calls.request_requeue(options.stage, checkpoint)
    except BridgeError as error:
        say(error)
        return NO_AGENT if isinstance(error, Unreachable) else NO
    say("requeue accepted; exit now" if reply.accepted else f"no requeue: {reply.message}")
    return YES if reply.accepted else NO


def _once(words: list[str]) -> int:
    from bridge_client import once

    if words[:1] in (["-h"], ["--help"]):
        _parse(words[:1])
    if len(words) < 3 or words[1] != "--" or not words[0].strip():
        _Parser().error(f"once needs a name, then `--`, then a command: {_ONCE}")
    try:
        name = environment.stage_name(words[0])
    except ValueError as error:
        _Parser().error(str(error))
    try:
        if environment.agent_present():
            require_agent()
        return once.run(name, words[2:])
    except BridgeError as error:
        say(f"once {name} was not run, since nothing tells whether it is done: {error}")
        return NO_AGENT


def _save_due(stage: str) -> int:
    """Says so once for each save, also to a script that then records none."""
    status = calls.get_status(stage=stage, can_save=True)
    if status.save_in or not status.HasField("save_in"):
        return NO
    calls.get_status(stage=stage, save_taken=True)
    return YES


def require_agent() -> None:
    """Raises `Unreachable` where no call can succeed."""
    if not os.environ.get(environment.SOCKET):
        raise Unreachable(environment.NO_AGENT)
    if not (os.path.exists(environment.socket_path()) or environment.mailbox()):
        raise Unreachable(environment.out_of_sight())


def _status(stage: str, as_json: bool) -> int:
    report: dict[str, Any] = {"agent": "ok", "container": mounts.in_container(), "python": sys.executable}
    result = YES
    try:
        require_agent()
        status = calls.get_status(stage=stage, list_checkpoints=True)
        newest = next((found for found in status.checkpoints if _is_good(found.path, found.fingerprint)), None)
        report.update(
            through=environment.mailbox() or environment.socket_path(),
            run=status.run_id,
            attempt=status.attempt,
            job=status.job_id,
            stop_due=status.stop_due,
            stop_reason=status.stop_reason or None,
            seconds_left=round(status.seconds_left) if status.HasField("seconds_left") else None,
            checkpoint=newest and newest.path,
            step=newest.step if newest and newest.HasField("step") else None,
            final=bool(newest and newest.final),
            callback=_callback_state(),
            run_folder=_folder_state(os.environ.get(environment.RUN_FOLDER, "")),
        )
        if status.checkpoints and newest is None:
            raise BridgeError(
                "all recorded checkpoints are gone or damaged; restore one, or submit a new job to start from zero"
            )
    except BridgeError as error:
        report["agent"], result = str(error), NO_AGENT if isinstance(error, Unreachable) else NO
    lines = (
        printable(f"{name.replace('_', ' ')}: {'-' if value is None else value}") for name, value in report.items()
    )
    print(json.dumps(report) if as_json else "\n".join(lines))
    return result


def _is_good(path: str, fingerprint: str) -> bool:
    """A script may ask often, so after its first question in a launch only the ends of a file are read."""
    if checkpoints.is_url(path):
        return True
    name = f"checked-{digest(path, fingerprint, os.environ.get(environment.LAUNCH))}"
    checked = os.path.join(os.path.dirname(environment.socket_path()), name)
    try:
        problem = checkpoints.examine(Checkpoint(path, fingerprint=fingerprint), not os.path.exists(checked))
    except OSError as error:
        raise BridgeError(f"cannot read the checkpoint {path} ({error.strerror}); try again") from None
    if problem and problem != checkpoints.GONE:
        say(f"warning: cannot resume from {path}: {problem}")
    if not problem:
        # Only the job's first node has that folder.
        with contextlib.suppress(OSError):
            os.mkdir(checked)
    return not problem


def _callback_state() -> str:
    """Whether Lightning, started with this Python and these variables, would add the callback."""
    import subprocess

    if not environment.switch(environment.CALLBACK, True):
        return f"switched off by {environment.CALLBACK}"
    # In a new process: this one may have been handed a path that training will not have.
    probe = subprocess.run([sys.executable, "-c", "import bridge_client"], capture_output=True)
    return "not found by this Python; see to PYTHONPATH" if probe.returncode else "adds itself"


def _folder_state(path: str) -> str:
    usable = os.access(path, os.W_OK) and not mounts.dies_with_container(path)
    return path if usable else f"{path} is not mounted; checkpoints need a dirpath or default_root_dir that is"
