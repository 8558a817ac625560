"""The options that several commands of `bridge-agent` share."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from typing import Any, Callable

import click

from bridge_client._protocol import environment
from bridge_client._protocol.signals import parse_signal
from host_agent import settings as parsers
from host_agent.settings import Settings

# Everything after the first word of the command is the command's.
RUNS_COMMAND = {"allow_interspersed_args": False}


def settings(given: dict[str, Any], command: Sequence[str]) -> Settings:
    # All but the first of the pattern's matches then stand before the `--`, and are taken for the command.
    if given["checkpoints"] and "--" in command and os.path.exists(command[0]) and not shutil.which(command[0]):
        raise click.UsageError(f"the shell has expanded --checkpoints, also to {command[0]}; put the pattern in quotes")
    return Settings(**{name: value for name, value in given.items() if value is not None})


def option(name: str, parse: Any, metavar: str, default: Any, description: str) -> Callable[[Any], Any]:
    variable = "REQUEUE_BRIDGE_" + name.upper().replace("-", "_")
    shown = default is not None
    return click.option(
        f"--{name}", type=parse, metavar=metavar, default=default, show_default=shown, envvar=variable, help=description
    )


def _via(value: str) -> str:
    way = {"followup": "follow-up", "follow_up": "follow-up"}.get(value.strip().lower(), value.strip().lower())
    if way not in ("auto", "requeue", "follow-up"):
        raise ValueError(f"{value!r} is no way to continue; choose auto, requeue or follow-up")
    return way


def _pattern(value: str) -> str:
    """No shell has seen the first line of a script, or a variable's value."""
    text = value.strip()
    text = text[1:-1] if text[1:] and text[0] == text[-1] and text[0] in "'\"" else text
    text = os.path.expanduser(os.path.expandvars(text.removeprefix("file://")))
    if "://" in text or text.startswith("--"):
        raise ValueError(f"{text[:80]!r} is no pattern of files; write one such as out/*.pt")
    if form := re.search(r"\$\{\w+[^\w}].*?\}|\$\(.*?\)|\[:\w+:\]", text):
        raise ValueError(f"only a shell understands {form[0][:80]}; use plain variables, *, ? or ranges such as [0-9]")
    if unset := {*re.findall(r"\$\{?(\w+)", text)} - {environment.RUN, environment.RUN_FOLDER}:
        raise ValueError(f"${min(unset)} is not set where the agent starts; set it at `sbatch`, or write its value")
    if re.search(r"\{[^}]*(,|\.\.)[^}]*\}", text):
        raise ValueError(f"{text[:80]!r} has braces, which only a shell expands; use *, ? or [...]")
    return text


state_dir = option(
    "state-dir",
    str,
    "DIR",
    None,
    "The folder for the run's records and checkpoints, shared by all nodes.  [default: .requeue-bridge]",
)


def of_the_agent(function: Any) -> Any:
    duration, count = parsers.parse_duration, click.IntRange
    for add in reversed(
        [
            click.option(
                "--recover/--no-recover",
                default=False,
                envvar="REQUEUE_BRIDGE_RECOVER",
                help="Go on after a crash or a hang.  [default: off]",
            ),
            option(
                "checkpoints",
                _pattern,
                "GLOB",
                None,
                "The files or folders that the program saves by itself. "
                "$REQUEUE_BRIDGE_CHECKPOINT names the newest that is whole.",
            ),
            option("save-every", parsers.parse_period, "DURATION", "auto", "Save and train on; or off."),
            option(
                "mtbf",
                parsers.parse_mtbf,
                "DURATION",
                "8h",
                "The job's mean time between failures, from which --save-every auto starts.",
            ),
            option(
                "hang-timeout",
                parsers.parse_period,
                "DURATION",
                "auto",
                "After this long without progress, log every rank's stack; or off. Only --recover ends anything.",
            ),
            option(
                "alert",
                str,
                "COMMAND",
                None,
                "Run this with sh when the run finishes, gives up or has trouble. It gets JSON on standard input.",
            ),
            option("warning-signal", parse_signal, "SIGNAL", "USR1", "The signal that asks for a stop."),
            option("min-margin", duration, "DURATION", "0s", "Stop at least this long before the time limit."),
            option("exit-grace", duration, "DURATION", "30s", "How long a workload that has stopped may take to exit."),
            option("max-requeues", count(0), "N", 100, "Give up after this many."),
            option("max-stalled-attempts", count(1), "N", 3, "Give up after this many in a row without progress."),
            option("via", _via, "WAY", "auto", "How to continue: auto, requeue or follow-up."),
            option(
                "restart-delay",
                parsers.parse_restart_delay,
                "DURATION",
                "10s",
                "The wait after a requeue; off leaves Slurm's.",
            ),
            option(
                "requeue-on-exit",
                parsers.parse_statuses,
                "STATUSES",
                None,
                "Continue after these statuses, as in 3,99.",
            ),
            option("notify-signal", parse_signal, "SIGNAL", None, "Send this to the workload when a stop falls due."),
            option(
                "on-change",
                parsers.parse_on_change,
                "WHAT",
                "fresh",
                "What a fit does that differs from its checkpoint: fresh, resume or fail.",
            ),
            option("run-id", parsers.parse_run_id, "ID", None, "Continue this run, or start it under this name."),
            state_dir,
            click.option(
                "--hooks/--no-hooks",
                default=True,
                envvar="REQUEUE_BRIDGE_HOOKS",
                help="Bring the client to the workload.  [default: on]",
            ),
            click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
        ]
    ):
        function = add(function)
    return function
