"""Lightning's entry point. Every `Trainer()` calls it, so it does next to nothing where there is no agent."""

from __future__ import annotations

from typing import Any

from bridge_client import environment


def callbacks() -> list[Any]:
    if not (environment.agent_present() and environment.switch(environment.CALLBACK, True)):
        return []
    from bridge_client.lightning.callback import AutomaticCallback

    return [AutomaticCallback()]
