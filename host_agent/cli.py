"""The `bridge-agent` command."""

from __future__ import annotations

import os
import re
import signal
import sys
from typing import Any, Callable, NoReturn

import click

from bridge_client import __version__
from bridge_client.signals import parse_signal
from host_agent import errors, log
from host_agent import settings as spellings
from host_agent.errors import AgentError
from host_agent.settings import Settings

# Everything after the first word of the command is the command's.
_RUNS_COMMAND = {"allow_interspersed_args": False}


def _option(name: str, parse: Any, metavar: str, default: Any, description: str) -> Callable[[Any], Any]:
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


_state_dir = _option(
    "state-dir", str, "DIR", None, "The ledger's folder, shared by all nodes.  [default: .requeue-bridge]"
)


def _agent_options(function: Any) -> Any:
    duration, count = spellings.parse_duration, click.IntRange
    for option in reversed(
        [
            click.option(
                "--recover/--no-recover",
                default=False,
                envvar="REQUEUE_BRIDGE_RECOVER",
                help="Go on after a crash or a hang.  [default: off]",
            ),
            _option("save-every", spellings.parse_period, "DURATION", "auto", "Save and train on; or off."),
            _option(
                "hang-timeout",
                spellings.parse_period,
                "DURATION",
                "auto",
                "After this long without progress, log every rank's stack; or off. Only --recover ends anything.",
            ),
            _option("warning-signal", parse_signal, "SIGNAL", "USR1", "The signal that asks for a stop."),
            _option("min-margin", duration, "DURATION", "0s", "Stop at least this long before the time limit."),
            _option(
                "exit-grace", duration, "DURATION", "30s", "How long a workload that has stopped may take to exit."
            ),
            _option("max-requeues", count(0), "N", 100, "Give up after this many."),
            _option("max-stalled-attempts", count(1), "N", 3, "Give up after this many in a row without progress."),
            _option("via", _via, "WAY", "auto", "How to continue: auto, requeue or follow-up."),
            _option(
                "restart-delay",
                spellings.parse_restart_delay,
                "DURATION",
                "10s",
                "The wait after a requeue; off leaves Slurm's.",
            ),
            _option(
                "requeue-on-exit",
                spellings.parse_statuses,
                "STATUSES",
                None,
                "Continue after these statuses, as in 3,99.",
            ),
            _option("notify-signal", parse_signal, "SIGNAL", None, "Send this to the workload when a stop falls due."),
            _option(
                "on-change",
                spellings.parse_on_change,
                "WHAT",
                "fresh",
                "What a fit does that differs from its checkpoint: fresh, resume or fail.",
            ),
            _option("run-id", spellings.parse_run_id, "ID", None, "Continue this run, or start it under this name."),
            _state_dir,
            click.option(
                "--hooks/--no-hooks",
                default=True,
                envvar="REQUEUE_BRIDGE_HOOKS",
                help="Bring the client to the workload.  [default: on]",
            ),
            click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
        ]
    ):
        function = option(function)
    return function


def _settings(options: dict[str, Any]) -> Settings:
    return Settings(**{name: value for name, value in options.items() if value is not None})


@click.group()
@click.version_option(__version__, prog_name="bridge-agent")
def agent() -> None:
    """Keeps a Slurm job going over time limits and preemption."""


@agent.command(context_settings=_RUNS_COMMAND)
@_agent_options
def run(command: tuple[str, ...], **options: Any) -> int:
    """Run COMMAND in a batch job, and continue the job when it has to stop.

    Each option is also a variable: --min-margin is REQUEUE_BRIDGE_MIN_MARGIN.
    """
    settings = _settings(options)
    # Loading gRPC takes a moment, and a signal in that moment is kept for later.
    signal.pthread_sigmask(signal.SIG_BLOCK, {settings.warning_signal, signal.SIGTERM})
    from host_agent.runtime.attempt import run_attempt
    from host_agent.scheduler.slurm import Slurm

    return run_attempt(settings, Slurm(os.environ), command)


@agent.command(context_settings=_RUNS_COMMAND)
@_option(
    "stop-after", spellings.parse_optional_duration, "DURATION", "10s", "Train this long before the stop, or never."
)
@click.option("--finish", is_flag=True, help="Let the restarted command run to its end.")
@click.option("--compare", is_flag=True, help="Hold the steps after the resume against the same steps without one.")
@_option("compare-steps", click.IntRange(1), "N", 20, "How many steps --compare trains twice.")
@_agent_options
def rehearse(
    command: tuple[str, ...], stop_after: float, finish: bool, compare: bool, compare_steps: int, **options: Any
) -> int:
    """Without Slurm: stop COMMAND, restart it, and report whether it saved and resumed."""
    from host_agent.runtime import rehearse as rehearsal

    source = click.get_current_context().get_parameter_source("compare_steps")
    compare |= source is click.core.ParameterSource.COMMANDLINE
    return rehearsal.rehearse(_settings(options), command, stop_after, finish, compare_steps if compare else 0)


@agent.command()
@click.argument("run_or_job", metavar="[RUN]", required=False)
@click.option("--json", "as_json", is_flag=True, help="For scripts.")
@_state_dir
def history(run_or_job: str | None, as_json: bool, state_dir: str | None) -> None:
    """List the runs, or the attempts of one run. A job id also names its run, and an array's id its tasks' runs."""
    from host_agent.ledger import places
    from host_agent.ledger.history import show

    click.echo(show(places.given(state_dir), run_or_job, as_json))


@agent.command(hidden=True)
@click.argument("python_version")
def lend(python_version: str) -> None:
    """Does nothing: the client needs no package in the image."""
    if not re.fullmatch(r"(?:python)?3\.\d+(?:\.\d+)?", python_version.strip().lower()):
        raise click.BadParameter(f"{python_version!r} is not a Python version; write it as in 3.12")
    click.echo(
        "There is nothing to fetch: the client runs on any Python from 3.9 on. If a job asked for this command, "
        "its image has an older requeue-bridge installed; uninstall or upgrade that."
    )


@agent.command()
def hook() -> None:
    """Print the enroot hook, for a site to install for everyone."""
    from host_agent.delivery import kit

    click.echo((kit.HOOKS / kit.ENROOT_HOOK).read_text(), nl=False)


def main() -> NoReturn:
    status = errors.OWN_FAILURE
    try:
        status = agent.main(sys.argv[1:] or ["--help"], "bridge-agent", standalone_mode=False) or 0
    except click.ClickException as error:
        log.say(f"{error.format_message().rstrip('.')}; see `bridge-agent {''.join(sys.argv[1:2])} --help`")
        status = errors.USAGE
    except click.Abort:
        status = 128 + signal.SIGINT
    except AgentError as error:
        log.say(str(error))
        status = error.status
    except OSError as error:
        log.say(f"{error}; check that path and its permissions")
    except Exception:
        sys.excepthook(*sys.exc_info())
    log.flush()
    # A normal exit would wait for any thread that is stuck on a disk.
    os._exit(status)
