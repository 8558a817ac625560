"""`rehearse --compare`: the steps after a resume, held against the same steps without one."""

from __future__ import annotations

import json
from itertools import zip_longest
from pathlib import Path
from typing import Any

from host_agent import log

Step = dict[str, Any]
_NAMED_WEIGHTS = 3
_KERNELS = (
    "the batches agree, so either the model keeps state that no checkpoint holds, or its kernels are not "
    "deterministic: try Trainer(deterministic=True), or Hugging Face's full_determinism=True"
)


def report(folder: Path, saved: int, resumed: int, steps: int) -> bool:
    """Whether they agree. `saved` and `resumed` are the numbers of the two attempts."""
    before, after = _read(folder / str(saved)), _read(folder / str(resumed))
    if not any(trace[1:] for trace in before.values()):
        log.say(
            "nothing was compared: --compare needs a Lightning or Hugging Face Trainer that trains on after the stop"
        )
        return False
    partings = []
    for rank in sorted({*before, *after}):
        for at, (one, other) in enumerate(zip_longest(before.get(rank, []), after.get(rank, []))):
            if difference := _difference(one, other):
                where = f"at step {(one or other)['step']}" + (f" on rank {rank}" if len(before) > 1 else "")
                partings.append((at, f"the resumed run parts from the undisturbed one {where}: {difference}"))
                break
    if partings:
        log.say(min(partings)[1])
        return False
    _, first, *_ = trace = before[min(before)]
    short = f" (the fit ended before all {steps})" if len(trace) <= steps else ""
    log.say(
        f"batches, losses and weights agree for {len(trace) - 1} steps after the resume, "
        f"from step {first['step']} to {trace[-1]['step']}{short}"
    )
    return True


def _read(folder: Path) -> dict[int, list[Step]]:
    """By rank: the weights at the save or the resume, and then each step."""
    return {int(path.stem): list(map(json.loads, path.read_text().splitlines())) for path in folder.glob("*.jsonl")}


def _difference(one: Step | None, other: Step | None) -> str:
    if one is None or other is None:
        return f"only the {'resumed' if one is None else 'undisturbed'} run got there"
    if (one["stage"], one["step"]) != (other["stage"], other["step"]):
        return f"it is at step {other['step']}" + (" of another fit" if one["stage"] != other["stage"] else "")
    if one.get("batches") != other.get("batches"):
        return "the batch differs; the order of the data, its split or its augmentation was not restored"
    if one.get("losses") != other.get("losses"):
        return f"the loss is {', '.join(other['losses'])} for {', '.join(one['losses'])}; {_KERNELS}"
    names = [
        name
        for name in {**one["weights"], **other["weights"]}
        if one["weights"].get(name) != other["weights"].get(name)
    ]
    if not names:
        return ""
    listed = ", ".join(names[:_NAMED_WEIGHTS]) + (", ..." if names[_NAMED_WEIGHTS:] else "")
    cause = _KERNELS if "batches" in one else "they were not restored"
    return f"the weights differ in {listed}; {cause}"
