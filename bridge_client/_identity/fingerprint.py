"""A loop's fingerprint: the traits that it is recognised by. The agent compares it with those of earlier loops."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from bridge_client._identity import command
from bridge_client._identity.call_site import CallSite
from bridge_client._identity.values import bounded, spelled
from bridge_client._protocol import environment, fingerprints
from bridge_client._protocol.fingerprints import OF_THE_JOB, digest
from bridge_client._state import code
from bridge_client._state.best_effort import BestEffort

TRAIT = "a trait by which the fit is recognised"
_SIZE_OF_THE_JOB = {
    "id": "SLURM_JOB_ID",
    "nodes": "SLURM_JOB_NUM_NODES",
    "processors": "SLURM_CPUS_ON_NODE",
    "processors for a task": "SLURM_CPUS_PER_TASK",
    "GPUs": "SLURM_GPUS_ON_NODE",
}

# By the attempt's token and the traits: how many such loops this process has begun.
_order: Counter[str] = Counter()


class Fingerprint:
    """What any loop has: its command, and the call that begins it. `bridge.proto` explains the parts.

    It is made within that call, before the loop has changed anything.
    """

    def __init__(self, name: str, best_effort: BestEffort, sizes: dict[str, Any] | None = None) -> None:
        self._name, self._best_effort = name, best_effort
        self.traits: dict[str, str] = {}
        self._data: dict[str, str] = {}
        self._hints: dict[str, str] = {}
        # Spelled only when the agent is told, which most fits of a search never come to.
        self._loops: dict[str, Any] = {}
        self._variables: dict[str, Any] = {}
        self._sizes = dict(sizes or {})
        self._samples = 0
        self._read(CallSite.current())
        call = self._hints.get("lines"), self._loops, self._variables
        key = digest(os.environ.get(environment.TOKEN), name, self.traits, self._data, call)
        _order[key] += 1
        self._hints["order"] = str(_order[key])

    def fields(self, ranks: int, has_begun: bool) -> dict[str, Any]:
        """For the call that announces the loop."""
        traits, task = dict(self.traits), environment.task()
        # Tasks that each train a model of their own run the same code.
        if ranks == 1 and task != ("0", "0"):
            traits[fingerprints.TASK] = "/".join(task)
        sizes = {OF_THE_JOB + name: os.environ.get(variable) for name, variable in _SIZE_OF_THE_JOB.items()}
        sizes = {**sizes, f"{OF_THE_JOB}cores": len(os.sched_getaffinity(0)), "world_size": ranks, **self._sizes}  # type: ignore[dict-item]
        variables = {**self._variables, **(self._best_effort.run(TRAIT, command.surroundings) or {})}
        self._hints["code"] = self._best_effort.run(code.PART, self._code) or ""
        parts = {"marks": traits, "data": self._data, "command": command.arguments()}
        for part, values in (("loops", self._loops), ("variables", variables), ("sizes", sizes)):
            parts[part] = {name: spelled(one) for name, one in values.items() if one is not None or part != "sizes"}
        fit = {part: bounded(values) for part, values in parts.items()}
        return {"fit": {**fit, "hints": self._hints, "samples": self._samples, "begun": has_begun}}

    @property
    def kind(self) -> str:
        return fingerprints.kind_of(self._name, bounded(self.traits))

    def _code(self) -> str:
        """A digest of the code that trains. Of a loop of one's own, that may be any."""
        return digest(code.sources())

    def _read(self, call: CallSite) -> None:
        self._loops, self._variables = call.loops, dict(call.variables)
        self._add_place(call)
        self._add_trial(call.trial)

    def _add_place(self, call: CallSite) -> None:
        """A loop of one's own may well resume in another branch than it began in."""
        self._variables["the calling line"] = digest(call.lines())

    def _add_trial(self, trial: Any) -> None:
        if trial is not None:
            self.traits.update({f"the trial's {name}": spelled(value) for name, value in trial.params.items()})
            self._hints["trial"] = str(trial.number)
