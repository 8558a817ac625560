"""The `bridge-agent` command."""

from __future__ import annotations

import os
import re
import signal
import sys
from typing import Any, NoReturn

import click

from bridge_client._protocol.version import VERSION
from host_agent import errors, log, options
from host_agent import settings as spellings
from host_agent.errors import AgentError
from host_agent.owner import commands
from host_agent.scheduler import SchedulerError
from host_agent.settings import Settings

# Everything after the first word of the command is the command's.
_RUNS_COMMAND = {"allow_interspersed_args": False}


def _settings(given: dict[str, Any]) -> Settings:
    return Settings(**{name: value for name, value in given.items() if value is not None})


@click.group(commands=commands.ALL)
@click.version_option(VERSION, prog_name="bridge-agent")
def agent() -> None:
    """Keeps a Slurm job going over time limits, preemption, crashes and hangs.

    \b
    Example: make this the first line of your batch script, and submit it as usual.
      #!/usr/bin/env -S bridge-agent run --recover -- bash
    """


@agent.command(context_settings=_RUNS_COMMAND)
@options.of_the_agent
def run(command: tuple[str, ...], **given: Any) -> int:
    """Run COMMAND in a batch job, and continue the job when it has to stop.

    Each option is also a variable: --min-margin is REQUEUE_BRIDGE_MIN_MARGIN.

    \b
    Example, as the first line of a batch script:
      #!/usr/bin/env -S bridge-agent run --recover --save-every 15m -- bash
    """
    settings = _settings(given)
    # Loading gRPC takes a moment, and a signal in that moment is kept for later.
    signal.pthread_sigmask(signal.SIG_BLOCK, {settings.warning_signal, signal.SIGTERM})
    from host_agent.runtime.attempt import run_attempt
    from host_agent.scheduler.slurm import Slurm

    return run_attempt(settings, Slurm(os.environ), command)


@agent.command(context_settings=_RUNS_COMMAND)
@options.option(
    "stop-after", spellings.parse_optional_duration, "DURATION", "10s", "Train this long before the stop, or never."
)
@click.option("--finish", is_flag=True, help="Let the restarted command run to its end.")
@click.option("--compare", is_flag=True, help="Hold the steps after the resume against the same steps without one.")
@options.option("compare-steps", click.IntRange(1), "N", 20, "How many steps --compare trains twice.")
@options.of_the_agent
def rehearse(
    command: tuple[str, ...], stop_after: float, finish: bool, compare: bool, compare_steps: int, **given: Any
) -> int:
    """Without Slurm: stop COMMAND, restart it, and report whether it saved and resumed.

    \b
    Example:
      bridge-agent rehearse --compare -- python train.py
    """
    from host_agent.runtime import rehearse as rehearsal

    source = click.get_current_context().get_parameter_source("compare_steps")
    compare |= source is click.core.ParameterSource.COMMANDLINE
    return rehearsal.rehearse(_settings(given), command, stop_after, finish, compare_steps if compare else 0)


@agent.command(hidden=True)
@click.argument("python_version")
def lend(python_version: str) -> None:
    """Does nothing: the client needs no package in the image.

    \b
    Example:
      bridge-agent lend 3.12
    """
    if not re.fullmatch(r"(?:python)?3\.\d+(?:\.\d+)?", python_version.strip().lower()):
        raise click.BadParameter(f"{python_version!r} is not a Python version; write it as in 3.12")
    click.echo(
        "There is nothing to fetch: the client runs on any Python from 3.9 on. If a job asked for this command, "
        "its image has an older requeue-bridge installed; uninstall or upgrade that."
    )


@agent.command()
def hook() -> None:
    """Print the enroot hook, for a site to install for everyone.

    \b
    Example, as root:
      bridge-agent hook > /etc/enroot/hooks.d/90-requeue-bridge.sh
      chmod +x /etc/enroot/hooks.d/90-requeue-bridge.sh
    """
    from host_agent.delivery import bundle

    click.echo((bundle.HOOKS / bundle.ENROOT_HOOK).read_text(), nl=False)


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
    except SchedulerError as error:
        log.say(f"Slurm does not answer ({error}); try again later")
    except OSError as error:
        log.say(f"{error}; check that path and its permissions")
    except Exception:
        sys.excepthook(*sys.exc_info())
    log.flush()
    # A normal exit would wait for any thread that is stuck on a disk.
    os._exit(status)
