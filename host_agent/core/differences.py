"""How a fit differs from one that the run knows: where each difference lies, and what it may be to the fit."""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bridge_client._protocol import fingerprints
from bridge_client._protocol.fingerprints import (
    HIDDEN,
    INHERITED,
    JOB_ID,
    LOOP,
    MASKS,
    OF_THE_JOB,
    SEED,
    SITE,
    digest,
    exact,
)
from host_agent.core.records import Fit

LINES, ORDER = "the calling line", "its turn among identical fits"


class Part(enum.Enum):
    COMMAND = "an argument, or an environment variable that the program names"
    SETTING = "the model, a hyperparameter, or the function that makes the call"
    SIZE = "how the trainer or the job is set up"
    DATA = "a data set, or a setting that may follow from it"
    LOOP = "a variable of a loop around the call"
    CALL = "the calling line, or the fit's turn"
    VARIABLE = "any other plain value at hand"


# Fits that agree in these are twins.
FIRM = (Part.COMMAND, Part.SETTING)


class Role(enum.Enum):
    NONE = "it may be anything"
    JOB = "it describes the job"
    LIMIT = "it says how long to train"
    SIZE = "it says how much goes into a step"
    LABEL = "it names the run"
    FOLDER = "it is the run's folder"
    WATCH = "it says how the fit is fed, logged or saved"
    RESUME = "it asks the script to resume"
    AMOUNT = "it is the size of a data set"


# The only names that mean anything to us. Of `--trainer.max-epochs`, that is `max_epochs`.
_NAMES = {
    Role.JOB: "attempt restart_count max_time",
    Role.LIMIT: "max_epochs max_steps max_iters num_train_epochs num_epochs n_epochs epochs steps",
    Role.SIZE: "batch_size per_device_train_batch_size accumulate_grad_batches gradient_accumulation_steps "
    "limit_train_batches steps_per_epoch total_steps num_training_steps devices num_nodes world_size",
    Role.LABEL: "run_name run_id exp_name experiment_name wandb_id job_id slurm_job_id",
    Role.FOLDER: "output_dir out_dir save_dir log_dir logging_dir default_root_dir",
    Role.WATCH: "num_workers",
    Role.RESUME: "resume resume_from_checkpoint",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}


class Difference(NamedTuple):
    part: Part
    name: str
    # None where the fit has no such trait.
    then: str | None
    now: str | None
    role: Role = Role.NONE

    @property
    def masked(self) -> str:
        """What the values differ in, if that is only something of the attempt's own."""
        then, now = (fingerprints.forms(value or "") for value in (self.then, self.now))
        return next((" and ".join(MASKS.get(mask, mask) for mask in now[form]) for form in now if form in then), "")

    @property
    def change(self) -> tuple[str, str]:
        then, now = ("not set" if value is None else exact(value) for value in (self.then, self.now))
        return then, now

    @property
    def is_text(self) -> bool:
        return all(value.startswith(HIDDEN) for value in self.change)

    @property
    def has_risen(self) -> bool:
        """A limit that is only a digest may have."""
        try:
            return float(self.change[1]) > float(self.change[0])
        except ValueError:
            return None not in (self.then, self.now)

    def __str__(self) -> str:
        if any(value.startswith(HIDDEN) for value in self.change):
            return f"{self.name} {'is new' if self.then is None else 'is gone' if self.now is None else 'has changed'}"
        return f"{self.name} was {self.change[0]} and is now {self.change[1]}"


def between(then: Fit, now: Fit) -> list[Difference]:
    found = [
        *_of(Part.COMMAND, then.command, now.command),
        # A fit that is loaded from a file has taken nothing over, and a spawned rank may not know its place.
        *(
            one
            for one in _of(Part.SETTING, then.marks, now.marks)
            if one.name not in (SITE, INHERITED) or all(one[2:4])
        ),
        *_of(Part.SIZE, then.sizes, now.sizes),
        *_of(Part.DATA, then.data, now.data),
        *_of(Part.LOOP, then.loops, now.loops),
        *_of(Part.CALL, _call(then), _call(now)),
    ]
    # An edit adds variables, and a branch sets some.
    for one in (one for one in _of(Part.VARIABLE, then.variables, now.variables) if one.then and one.now):
        is_given = one.name.startswith("$") and "None" not in one.change
        found.append(one._replace(part=Part.COMMAND) if is_given else one)
    return _with_roles(found, has_limits=any(_ROLES.get(name) is Role.LIMIT for name in now.sizes))


def of_format_2(fit: Fit) -> Fit:
    """That format had only digests of the command and the sizes, and spelled out every text."""

    def hidden(traits: Mapping[str, str]) -> dict[str, str]:
        return {name: HIDDEN + digest(one) if "'" in one or '"' in one else one for name, one in traits.items()}

    def hints(**names: str) -> dict[str, str]:
        return {name: HIDDEN + fit.hints.get(hint, "") for hint, name in names.items()}

    return dataclasses.replace(
        fit,
        marks=hidden({name: value for name, value in fit.marks.items() if name != LOOP}),
        data=hidden(fit.data),
        command=hints(arguments="the command"),
        loops={LOOP: HIDDEN + digest(fit.marks.get(LOOP))},
        variables=hints(seed=SEED, command="a path or a limit in the command", sizes="a path, a name or a size"),
        sizes=hints(limits="max_steps"),
    )


def _of(part: Part, then: Mapping[str, str], now: Mapping[str, str]) -> Iterator[Difference]:
    for name in sorted({name for name, _ in then.items() ^ now.items()}):
        one = Difference(part, name, then.get(name), now.get(name))
        if one.change[0] != one.change[1]:
            yield one


def _call(fit: Fit) -> dict[str, str]:
    return {LINES: HIDDEN + fit.hints.get("lines", ""), ORDER: fit.hints.get("order", "")}


def _with_roles(found: list[Difference], has_limits: bool) -> list[Difference]:
    """A value that has changed just as one of the trainer's has is taken to be that one, whatever its name."""
    sizes = [one._replace(role=_role_of_a_size(one.name)) for one in found if one.part is Part.SIZE]
    # A folder is often named after what is trained, and on a new cluster a job's id is as small as a fold's number.
    sources = (one for one in sizes if one.role not in (Role.LABEL, Role.FOLDER) and one.name != JOB_ID)
    roles = {one.change: one.role for one in sources if one.then and one.now}
    ids = {one.change for one in sizes if one.name == JOB_ID}
    # Small numbers coincide, as where `--seed` and `--epochs` both go from 1 to 2.
    carriers = Counter((one.part, one.change) for one in found)
    seeds = {one.change for one in found if one.name == SEED}
    # Where the trainer's own limits have not moved, `steps` counts something else.
    limits_count = not has_limits or any(one.role is Role.LIMIT for one in sizes)

    def role(one: Difference) -> Role:
        name = _last_word(one.name)
        named = _ROLES.get(name) or next((size.role for size in sizes if size.name == name), Role.NONE)
        if named is Role.LABEL and one.change in ids:
            return Role.JOB
        if named is not Role.NONE:
            return named if named is not Role.LIMIT or limits_count else Role.NONE
        is_the_only = one.part is Part.VARIABLE or carriers[one.part, one.change] == 1
        return roles.get(one.change, Role.NONE) if is_the_only and one.change not in seeds else Role.NONE

    has_none = (Part.SIZE, Part.LOOP, Part.CALL)
    return sizes + [
        one if one.part in has_none else one._replace(role=role(one)) for one in found if one.part is not Part.SIZE
    ]


def _role_of_a_size(name: str) -> Role:
    if name.startswith((OF_THE_JOB, "the size of ")):
        return Role.JOB if name.startswith(OF_THE_JOB) else Role.AMOUNT
    return _ROLES.get(name, Role.WATCH)


def _last_word(name: str) -> str:
    return name.rpartition(".")[2].rpartition(" ")[2].strip("-+$_'").replace("-", "_").lower()
