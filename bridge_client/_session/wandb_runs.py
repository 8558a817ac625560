"""Has `wandb.init()` open the run that it opened in an earlier launch.

Within a fit, that is the fit's run. Before one, the call is known only by its occasion; and it gets only a run that a
fit has logged to, since other work begins anew in each launch.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import weakref
from typing import Any, Callable, Protocol

from bridge_client._identity.occasion import Occasion
from bridge_client._protocol import environment
from bridge_client._state import journal
from bridge_client._state.best_effort import say_once

_CALLS, _RUNS = "calls of wandb.init", "W&B run"


class Owner(Protocol):
    """A fit's logs."""

    @property
    def is_known(self) -> bool: ...

    @property
    def wandb_run(self) -> str | None: ...


_owner: Callable[[], Owner | None] = lambda: None  # noqa: E731
# The runs of this process for which the script gave no id.
_left_to_us: set[str] = set()


def install() -> None:
    """Safe to repeat. It does nothing before the script has imported wandb."""
    wandb: Any = sys.modules.get("wandb")
    init = getattr(wandb, "init", None)
    if init is None or getattr(inspect.unwrap(init, stop=_is_ours), "_requeue_bridge", False):
        return

    @functools.wraps(init)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return _init(init, arguments, keywords) if environment.agent_present() else init(*arguments, **keywords)

    wrapped._requeue_bridge = True  # type: ignore[attr-defined]
    wandb.init = wrapped


def belong_to(owner: Owner) -> None:
    """The runs that are opened from now on, for as long as that fit is known."""
    global _owner
    _owner = weakref.ref(owner)
    install()


def active() -> Any:
    """The open run, or None."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if getattr(run, "disabled", False) else run


def was_left_to_us(run_id: str) -> bool:
    return run_id in _left_to_us


def claim(run_id: str, has_finished: bool) -> None:
    """A fit logs to it."""
    journal.write({"has_finished": has_finished}, _RUNS, run_id)


def is_claimed(run_id: str) -> bool:
    return journal.read(_RUNS, run_id) is not None


def _is_ours(init: Any) -> bool:
    return hasattr(init, "_requeue_bridge")


def _init(init: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    call = _quietly(lambda: _Call(dict(inspect.signature(init).bind(*arguments, **keywords).arguments)))
    run = None
    if call is not None and call.earlier is not None:
        try:
            run = init(**{**call.given, "id": call.earlier, "resume": "allow"})
        except Exception as error:
            # It may have been deleted. The error's text may hold a key.
            say_once(f"warning: the W&B run {call.earlier} cannot go on ({type(error).__name__}), so a new one begins")
    if run is None:
        run = init(*arguments, **keywords)
    if call is not None:
        _quietly(lambda: call.opened(run))
    return run


def _quietly(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        say_once(f"warning: W&B may begin a new run in each launch ({type(error).__name__}); give it an id")
        return None


class _Call:
    """`earlier` is the id of the run to go on with, if any."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given, self.earlier = given, None
        self._before, self._occasion = active(), None
        own, owner = self._setting("id", "run_id"), _owner()
        decided = any(map(self._setting, ("resume_from", "fork_from", "sweep_id")))
        decided |= self._setting("resume") not in (None, "allow")
        self._is_left_to_us = not (own or decided)
        if not self._is_left_to_us:
            self.earlier = own if own and not decided and is_claimed(own) else None
        elif owner is not None and owner.is_known:
            self.earlier = owner.wandb_run if self._before is None else None
        else:
            self._occasion = Occasion.of(given)
            self.earlier = _recall(self._occasion)

    def opened(self, run: Any) -> None:
        if run is self._before or run.disabled:
            return
        if self._is_left_to_us:
            _left_to_us.add(run.id)
        if self._occasion is not None:
            _remember(self._occasion, run.id, self.earlier)
        if run.id == self.earlier:
            _allow_changes(run.config)

    def _setting(self, argument: str, name: str = "") -> Any:
        name, settings = name or argument, self.given.get("settings")
        among_settings = settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)
        return self.given.get(argument) or among_settings or os.environ.get(f"WANDB_{name.upper()}") or None


def _launch() -> list[str | None]:
    return [os.environ.get(name) for name in (environment.ATTEMPT, environment.LAUNCH, "TORCHELASTIC_RESTART_COUNT")]


def _recall(occasion: Occasion) -> str | None:
    """Of runs that nothing tells apart, the first that this launch has not opened."""
    known = journal.read(_CALLS, occasion.key) or {}
    claims = {run_id: claimed for run_id in known if (claimed := journal.read(_RUNS, run_id))}
    for run_id, claimed in claims.items():
        is_the_one_cut_off = len(claims) == 1 and not claimed["has_finished"]
        call = known[run_id]
        if call["launch"] != _launch() and (is_the_one_cut_off or occasion.agrees_with(call["variables"])):
            return str(run_id)
    return None


def _remember(occasion: Occasion, run_id: str, in_place_of: str | None) -> None:
    known = journal.read(_CALLS, occasion.key) or {}
    known = {run_id if one == in_place_of else one: call for one, call in known.items()}
    journal.write({**known, run_id: {"launch": _launch(), "variables": occasion.variables}}, _CALLS, occasion.key)


def _allow_changes(config: Any) -> None:
    """A run that goes on has its old config, and would refuse this launch's job id or folder with an error."""
    sanitize = config._sanitize
    vars(config)["_sanitize"] = lambda key, value, *_, **__: sanitize(key, value, True)
