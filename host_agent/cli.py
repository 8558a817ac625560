"""The `bridge-agent` command."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any, NoReturn

import click

from bridge_client._protocol.version import VERSION
from host_agent import errors, log, options
from host_agent.errors import AgentError
from host_agent.scheduler import SchedulerError


class _Commands(click.Group):
    """Loads the other commands only when one is asked for, so that a job's `run` depends on none of them."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            self.list_commands(ctx)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        from host_agent.commands.cli import ALL
        from host_agent.rehearsal.cli import rehearse

        for command in (*ALL, rehearse):
            self.add_command(command)
        return super().list_commands(ctx)


@click.group(cls=_Commands)
@click.version_option(VERSION, prog_name="bridge-agent")
def agent() -> None:
    """Keeps a Slurm job going over time limits, preemption, crashes and hangs.

    \b
    Example: make this the first line of your batch script, and submit it as usual.
      #!/usr/bin/env -S bridge-agent run --recover -- bash
    """


@agent.command(context_settings=options.RUNS_COMMAND)
@options.of_the_agent
def run(command: tuple[str, ...], **given: Any) -> int:
    """Run COMMAND in a batch job, and continue the job when it has to stop.

    Each option is also a variable: --min-margin is REQUEUE_BRIDGE_MIN_MARGIN.

    \b
    Example, as the first line of a batch script:
      #!/usr/bin/env -S bridge-agent run --recover --save-every 15m -- bash
    """
    settings = options.settings(given, command)
    # Loading gRPC takes a moment, and a signal in that moment is kept for later.
    signal.pthread_sigmask(signal.SIG_BLOCK, {settings.warning_signal, signal.SIGTERM})
    from host_agent.runtime.attempt import run_attempt
    from host_agent.scheduler.slurm import Slurm

    return run_attempt(settings, Slurm(os.environ), command)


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
