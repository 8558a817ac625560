"""The traits of the command that this process was started with."""

from __future__ import annotations

import functools
import multiprocessing
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from bridge_client._identity.values import spelled
from bridge_client._startup import start
from bridge_client._state import code

# Any other word before an `=` may be the beginning of a key.
_OPTION = re.compile(
    r"(--[A-Za-z][\w.-]{0,60}|-[A-Za-z]{1,3}|[+~]{0,2}[A-Za-z_][\w.@/-]{0,60}(?==[^=]))(?:=(.*))?", re.S
)
# Slurm, the launchers and the agent set these anew for each attempt.
_OF_THE_JOB = re.compile(
    r"(SLURMD?|REQUEUE_BRIDGE|MASTER|CUDA|NCCL|TORCHELASTIC|OMPI?|PMIX?)_|PYTHON"
    r"|((LOCAL|NODE|GROUP)_)?(RANK|WORLD_SIZE)$|(LD_LIBRARY_PATH|PATH|HOSTNAME|TMPDIR|PWD|_)$"
)


def arguments() -> dict[str, str]:
    """By option, or by place for a word that belongs to none."""
    program, *words = _words()
    found, places = {"the program": spelled(os.path.basename(program) if os.path.isfile(program) else program)}, 0
    for word in words:
        if option := _OPTION.fullmatch(word):
            name, value = option[1], True if option[2] is None else option[2]
        else:
            name, value = f"argument {(places := places + 1)}", word
        while name in found:
            name += "'"
        found[name] = spelled(value)
    return found


def surroundings() -> dict[str, object]:
    """Where it runs, and the environment variables that the user's own code names."""
    program = _words()[0]
    # Other files often name variables that merely differ between logins.
    names = {name: f"the variable {name}" for name in _named_in(tuple(code.paths()))}
    names.update({name: f"${name}" for name in named_by_the_program()})
    given = environment()
    return {
        "the program's folder": os.path.dirname(program) if os.path.isfile(program) else "",
        "the working directory": os.getcwd(),
        **{label: given.get(name) for name, label in names.items() if not _OF_THE_JOB.match(name)},
    }


def named_by_the_program() -> set[str]:
    """Of environment variables. A child of `multiprocessing` cannot tell which of them its parent has set."""
    return set() if multiprocessing.parent_process() else start.variables_in(_words()[0])


def environment() -> dict[str, str]:
    """Without what the script has set itself, and what belongs to the job."""
    entries = (os.fsdecode(entry).partition("=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in entries if not _OF_THE_JOB.match(name)}


def _words() -> list[str]:
    """A child of `multiprocessing` has a command line of its own, and its parent's `sys.argv`."""
    words: list[str] = start.joined(sys.argv) if multiprocessing.parent_process() else start.running().words()
    return words


@functools.lru_cache(maxsize=1)
def _named_in(paths: Iterable[str]) -> set[str]:
    return {name for path in paths for name in start.variables_in(path)}
