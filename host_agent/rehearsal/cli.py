"""The options of `bridge-agent rehearse`."""

from __future__ import annotations

from typing import Any

import click

from host_agent import options
from host_agent.settings import parse_optional_duration


@click.command(context_settings=options.RUNS_COMMAND)
@options.option("stop-after", parse_optional_duration, "DURATION", "10s", "Train this long before the stop, or never.")
@options.option(
    "start-within",
    parse_optional_duration,
    "DURATION",
    "90s",
    "Give up if no loop has called and no checkpoint has come by then; or never.",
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
    # Late, since the commands for a login node load this module too, and need no gRPC.
    from host_agent.rehearsal import rehearse as rehearsal

    source = click.get_current_context().get_parameter_source("compare_steps")
    compare |= source is click.core.ParameterSource.COMMANDLINE
    given["start_within"] = (given["start_within"] or None) if stop_after or compare else None
    return rehearsal.rehearse(
        options.settings(given, command), command, stop_after, finish, compare_steps if compare else 0
    )
