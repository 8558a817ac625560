"""Reads the batch script for what will go wrong later. It guesses, so it only ever warns."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bridge_client._protocol.fingerprints import digest
from host_agent.core.job import BatchScript, PathGuard
from host_agent.scheduler import Scheduler, SchedulerError
from host_agent.settings import Settings

_MAX_BYTES = 100_000
_SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
_LAUNCHER = re.compile("srun|torchrun|mpirun|mpiexec|accelerate|deepspeed")
_PROGRAM = re.compile(r"python[\d.]*|apptainer|singularity|uv")
_HERE_DOCUMENT = re.compile(r"(?<!<)<<-?[ \t]*\\?(['\"]?)(\w+)\1")
_TOKEN = re.compile(
    r"""\#[^\n]* | \\\n
    | (?P<word>(?:\\[^\n] | '[^']*' | "(?:\\.|[^"\\])*" | \$\([^()]*\) | [<>]& | &> | [^\s;&|()'"\\])+)
    | (?P<end>(?:&& | \|\| | \|&?) \s* | [;&\n()])""",
    re.DOTALL | re.VERBOSE,
)
# Words that may stand before a command's name, with their options and durations.
_PREFIX = re.compile(
    r"if|then|elif|else|while|until|do|[!{]|time|exec|env|nohup|timeout|stdbuf|\w+=.*|-.*|[\d.]+[smhd]?|(SIG)?[A-Z]+\d?",
    re.DOTALL,
)
_READS_PATH = re.compile(r"\$\{?PYTHONPATH\b")
_EXTENDS_PATH = re.compile(r"(.*[=,])?\w*PYTHONPATH\+?=(?!.*PYTHONPATH\}?\"?/).*", re.DOTALL)
_REPLACES_PATH = re.compile(r"^[^#\n]*?(?<![\w,=])PYTHONPATH=(?!\S*\$\{?PYTHONPATH)", re.MULTILINE)


class Command(NamedTuple):
    before: list[str]
    name: str
    arguments: list[str]
    end: str


class Sequel(NamedTuple):
    """What comes after a command."""

    # That of the last command of its pipe.
    end: str = ""
    # Something is then done without a look at the status.
    runs_on: bool = False
    # So it is after the `&&` chain that follows, and that chain does not leave.
    chain_runs_on: bool = False
    # A `wait` for one process.
    is_waited_for: bool = False


def read(command: Sequence[str], scheduler: Scheduler, settings: Settings) -> BatchScript:
    options, text = _shell_text(command)
    is_interpreter, outer = any(word.endswith("/slurm_script") for word in command), ""
    if not is_interpreter:
        with contextlib.suppress(SchedulerError):
            outer = scheduler.batch_script()[:_MAX_BYTES]
    script = examine(text, options, settings)
    # Slurm's copy of the script lies in another folder for each job.
    words = [os.path.basename(word) if word.endswith("/slurm_script") else word for word in command]
    warnings = (*script.warnings, *(_of_the_batch_script(outer) if outer else ()))
    return dataclasses.replace(script, digest=digest(words, text), warnings=warnings)


def would_start_the_agent(command: Sequence[str]) -> bool:
    """Whether the command is itself a script with the agent in its first line."""
    with contextlib.suppress(OSError):
        if os.path.isfile(command[0]):
            with open(command[0], "rb") as file:
                return bool(re.match(rb"#!.*\bbridge-agent\s+run\b", file.readline(_MAX_BYTES)))
    return False


def examine(text: str, options: Sequence[str], settings: Settings) -> BatchScript:
    """`options` are the shell's own."""
    commands = list(_commands(text))
    kind = _LAUNCHER if any(_LAUNCHER.fullmatch(command.name) for command in commands) else _PROGRAM
    switches, piped, runs_on = _switched(set(), options), "", ""
    warnings: list[str] = []
    unheeded, guard = False, _path_guard(text, commands)
    hides_client = guard is PathGuard.NONE and settings.hooks and _REPLACES_PATH.search(text)
    reads_pipes = "PIPESTATUS" in text
    for command, sequel in zip(commands, _sequels(commands)):
        if command.name == "set":
            switches = _switched(switches, command.arguments)
        if command.name == "trap":
            warnings += _of_a_trap(command, settings)
        if not kind.fullmatch(command.name):
            continue
        warnings += _of_a_launch(command, settings)
        if command.end.startswith("|") and command.end != "||" and "pipefail" not in switches:
            piped = piped or command.name * (not reads_pipes)
        if "e" not in switches and sequel.runs_on:
            runs_on = runs_on or command.name
        elif sequel.end == "&" and not sequel.is_waited_for:
            unheeded = True
            warnings.append(f"`wait` alone hides the status of {command.name}; wait for each process by its id")
        # `set -e` passes over a failure before `&&`. Only a loop that tries again is after just that.
        unheeded = unheeded or sequel.chain_runs_on
        if hides_client and command.name != "srun":
            warnings.append(
                "the script replaces PYTHONPATH and reads it, so a Python outside srun has no client unless it is "
                "installed there; end the value with `:$PYTHONPATH`"
            )
    if runs_on:
        warnings.append(
            f"the script goes on after {runs_on} has failed or been interrupted, so its later lines may get a "
            "half-trained model; begin it with `set -eo pipefail`"
        )
    if piped:
        warnings.append(f"a pipe hides the status of {piped}; begin the script with `set -eo pipefail`")
    return BatchScript("", tuple(dict.fromkeys(warnings)), bool(piped), bool(runs_on) or unheeded, guard)


def _shell_text(command: Sequence[str]) -> tuple[Sequence[str], str]:
    """The options and the text of a command that is a shell script."""
    is_shell, at = os.path.basename(command[0]) in _SHELLS, 1
    while is_shell and at < len(command) and command[at].startswith(("-", "+")):
        at += 2 if command[at].endswith("o") else 1
    options, path = (command[1:at], "".join(command[at : at + 1])) if is_shell else ((), command[0])
    if any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in options):
        return options, path[:_MAX_BYTES]
    with contextlib.suppress(OSError):
        # Reading a pipe would take the script away from its shell.
        if os.path.isfile(path) and not path.startswith("/dev/"):
            with open(path, "rb") as file:
                text = os.fsdecode(file.read(_MAX_BYTES))
            if is_shell:
                return options, text
            if first := re.match(rf"#!.*\b(?:{'|'.join(_SHELLS)})\b(.*)", text):
                return first[1].split(), text
    return (), ""


def _commands(text: str) -> Iterator[Command]:
    words: list[str] = []
    for token in _TOKEN.finditer("".join(_lines_of_code(text))):
        if token["word"]:
            words.append(token["word"])
        elif token["end"] and words:
            at = next((at for at, word in enumerate(words) if not _PREFIX.fullmatch(word)), len(words))
            name = os.path.basename("".join(words[at : at + 1]).strip("'\""))
            yield Command(words[:at], name, words[at + 1 :], token["end"].strip())
            words = []


def _lines_of_code(text: str) -> Iterator[str]:
    """Without the here-documents. A `<<` whose word ends no document is something else, such as a shift."""
    lines, awaited = text.split("\n"), None
    last_at = {line.lstrip("\t"): at for at, line in enumerate(lines)}
    for at, line in enumerate(lines):
        if awaited is not None:
            awaited = None if line.lstrip("\t") == awaited else awaited
        elif opening := next((one for one in _HERE_DOCUMENT.finditer(line) if last_at.get(one[2], 0) > at), None):
            awaited = opening[2]
            yield f"{line[: opening.start()]}{line[opening.end() :]}\n"
        else:
            yield f"{line}\n"


def _switched(switches: set[str], words: Sequence[str]) -> set[str]:
    for word, following in zip(words, [*words[1:], ""]):
        if re.fullmatch(r"[-+][a-zA-Z]+", word):
            named = {*word[1:], following.replace("errexit", "e") * word.endswith("o")}
            named &= {"e", "pipefail"}
            switches = switches | named if word[0] == "-" else switches - named
    return switches


def _sequels(commands: Sequence[Command]) -> list[Sequel]:
    """From the last command to the first, so that each is looked at once."""
    sequels: list[Sequel] = []
    after = Sequel()
    # Whether what follows ignores a status, what follows the pipe does, and what follows the `&&` chain does.
    next_ignores = pipe_runs_on = chain_runs_on = False
    for command in reversed(commands):
        end, chain = after.end, after.chain_runs_on
        if command.end not in ("|", "|&") or not sequels:
            end, chain = command.end, command.end == "&&" and chain_runs_on
            pipe_runs_on = next_ignores and end not in ("&&", "||")
        runs_on = pipe_runs_on and not {"if", "elif", "while", "until", "exec"} & {*command.before}
        is_waited_for = after.is_waited_for or (command.name == "wait" and bool(command.arguments))
        sequels.append(after := Sequel(end, runs_on, chain, is_waited_for))
        leaves = command.name in ("break", "exit", "return")
        chain_runs_on = not leaves and (chain if command.end == "&&" else runs_on)
        if command.name not in ("fi", "esac", "}"):
            next_ignores = _ignores_the_status(command)
    return sequels[::-1]


def _ignores_the_status(command: Command) -> bool:
    """Of the command before it."""
    looks = re.search(r"\$[?!]|PIPESTATUS", " ".join([*command.before, *command.arguments]))
    return not (looks or {"else", "elif"} & {*command.before} or (command.name, command.arguments) == ("exit", []))


def _path_guard(text: str, commands: Sequence[Command]) -> PathGuard:
    """A script that uses the variable for a path of its own must find it as it left it."""
    for command in commands:
        words = [] if command.name in ("echo", "printf") else [*command.before, command.name, *command.arguments]
        if any(_READS_PATH.search(word) and not _EXTENDS_PATH.fullmatch(word) for word in words):
            return PathGuard.NONE
    if _REPLACES_PATH.search(text) and "RETURN" not in text:
        return PathGuard.EVERYWHERE
    loads = any(command.name in ("source", ".") for command in commands)
    return PathGuard.TOP if loads or "PYTHONPATH" in text else PathGuard.NONE


def _of_a_trap(command: Command, settings: Settings) -> Iterator[str]:
    named = {word.upper().removeprefix("SIG") for word in command.arguments[1:]}
    acts = "".join(command.arguments[:1]).strip("'\"") not in ("", "-")
    for number in sorted({signal.SIGUSR1, signal.SIGUSR2, settings.warning_signal} - {signal.SIGTERM}):
        name = signal.Signals(number).name.removeprefix("SIG")
        if acts and {name, str(int(number))} & named and number != settings.notify_signal:
            yield (
                f"the script's trap on {name} will never run, since a signal to the batch script goes to the "
                f"agent; delete it, as the agent requeues by itself, or use --notify-signal {name}"
            )


def _of_a_launch(command: Command, settings: Settings) -> Iterator[str]:
    if "timeout" in command.before and command.name == "srun":
        yield (
            "`timeout` makes srun kill its tasks, so the work since the last checkpoint is lost then; "
            "leave it out, since the agent stops training before the time limit"
        )
    replaces = any(re.fullmatch(r"PYTHONPATH=(?!.*\$\{?PYTHONPATH).*", word) for word in command.before)
    if replaces and command.name != "srun" and settings.hooks:
        yield (
            f"`PYTHONPATH=... {command.name}` hides the client, unless it is installed for that Python; "
            "end the value with `:$PYTHONPATH`"
        )


def _of_the_batch_script(text: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        if b"/slurm_script\0" in Path(f"/proc/{os.getppid()}/cmdline").read_bytes():
            yield (
                "the agent was started without `exec`, so a signal to the batch script ends the job instead of "
                "reaching the agent, and the lines after it also run after a stop; write `exec bridge-agent run`"
            )
            return
    commands = list(_commands(text))
    agent = next((at for at, command in enumerate(commands) if command.name == "bridge-agent"), 0)
    for words in (command.arguments for command in commands[agent : agent + 1]):
        for pattern in re.findall(r"--checkpoints[= ](\S+)", " ".join(words)):
            if re.search(r"[*?[]", pattern) and not re.search(r"['\"\\]", pattern):
                yield f"the shell will expand {pattern} once it has a match, as in the next attempt; put it in quotes"
        if any(re.match(r"[^'\\]*\$\{?REQUEUE_BRIDGE_CHECKPOINT\b", word) for word in words):
            yield (
                "$REQUEUE_BRIDGE_CHECKPOINT is read before the agent has set it, so the program will start over; "
                "make the script's first line `#!/usr/bin/env -S bridge-agent run OPTIONS -- bash` instead"
            )
    if any(command.name == "trap" for command in commands[:agent]) and "exec" in commands[agent].before:
        yield (
            "a trap before `exec bridge-agent` will never run; "
            "make the script's first line `#!/usr/bin/env -S bridge-agent run -- bash` instead"
        )
