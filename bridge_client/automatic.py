"""Where the client adds itself to a script that does not name it."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from bridge_client._protocol import environment


def callbacks() -> list[Any]:
    """Lightning's entry point. Every `Trainer()` calls it, so it does next to nothing where there is no agent."""
    if not (environment.agent_present() and environment.switch(environment.CALLBACK, True)):
        return []
    from bridge_client.lightning.callback import AutomaticCallback

    return [AutomaticCallback()]


def hugging_face() -> None:
    """`start` calls this once a script has imported that `Trainer`."""
    if environment.agent_present() and environment.switch(environment.CALLBACK, True):
        from bridge_client.huggingface import hooks

        hooks.install()


def wandb() -> None:
    """And this once it has imported wandb."""
    if environment.agent_present() and environment.switch(environment.CALLBACK, True):
        from bridge_client._session import wandb_runs

        wandb_runs.install()


def exit_called(code: object) -> None:
    """The bundle's start-up code calls this in a script that has a handler for the warning signal."""
    from bridge_client._health import exit_record

    if recorder := exit_record.current():
        recorder.exit_called(code, (frame for frame, _ in traceback.walk_stack(sys._getframe())))
