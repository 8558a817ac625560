"""The words in which a fit tells the agent who it is, so that it gets no other fit's checkpoints.

A fingerprint is made of traits, each with a name and a value. A value's first line is the value itself, or a digest
where it could be a key. Each further line is a form that it shares with values which stand for the same thing: a
digest, and the letters of what was masked in it.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

# The traits that the agent knows by name. The first two count only where both fits have them.
SITE = "the place of the call"
INHERITED = "what it took over from the fit before"
TASK = "the task"
SHAPES = "the model's shapes"
START = "the checkpoint that it is told to begin from"
SEED = "the seed"
# These begin the names of others.
OF_THE_MODEL, OF_THE_JOB, OF_A_DATA_MODULE = "the model's ", "the job's ", "the data module's "
# A variable of its own that is true or false; not one that a caller gives, nor a field of a configuration.
FLAG = "the flag "
JOB_ID = f"{OF_THE_JOB}id"
# In format 2, one trait held all the loop variables.
LOOP = "the loop around the call"

# Begins a value that is only a digest.
HIDDEN = "#"
TIME, JOB, NODE, PORT, TEMPORARY, UUID, FILE = "tjnpduf"
MASKS = {
    TIME: "a time within the attempt",
    JOB: "the job's id",
    NODE: "the job's node",
    PORT: "a port of the job",
    TEMPORARY: "a temporary folder",
    UUID: "a UUID",
    FILE: "the same file",
}

# A change that the agent and the client each may find, and that the log names once.
OTHER_DATA = "the data has changed"
# Begins the fingerprint of a checkpoint that a loop has written in its own way.
OWN = "own:"
# Begins a checkpoint's note where the loop learns its limit only after its fingerprint is made. The limit follows, if
# the loop can go on from its end.
LIMIT = "limit="
# In the name of an evaluation's stage, between its kind and a digest of what it is known by.
OF_AN_EVALUATION = "~"
# The note of an evaluation's checkpoint, where it could not use what the attempt before had saved.
AFRESH = "afresh"


def is_an_evaluation(stage: str) -> bool:
    return bool(re.fullmatch(rf"[a-z]+{OF_AN_EVALUATION}[0-9a-f]{{12}}(-\d+)?", stage))


def encoded(exact: str, forms: Mapping[str, str]) -> str:
    return "\n".join([exact, *(f"{form} {masks}" for form, masks in forms.items())])


def exact(value: str) -> str:
    return value.partition("\n")[0]


def forms(value: str) -> dict[str, str]:
    return {form: masks for form, _, masks in (line.partition(" ") for line in value.split("\n")[1:])}


def file_form(path: str) -> str:
    return digest(FILE, path)


def kind_of(name: str, traits: Mapping[str, str]) -> str:
    """The same for all fits that could be one, such as the folds of a model: no excuse covers a model or a rate."""
    firm = (
        (trait, value)
        for trait, value in traits.items()
        if trait.startswith(OF_THE_MODEL)
        or (value.startswith(("0.", *"123456789")) and ("." in value or "e-" in value))
    )
    return digest(name, sorted(item for item in firm if "\n" not in item[1]))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
