"""The options of `bridge-agent run`, and the spellings of their values."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"([0-9]{1,9}(?:\.[0-9]+)?|\.[0-9]+)"
_PART = re.compile(_NUMBER + r"\s*(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)\s*")
_SLURM = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_OFF = ("off", "none", "no", "never", "false")
_SHORTEST_RESTART_SECONDS = 5.0


@dataclass(frozen=True)
class Settings:
    # SIGUSR1. Signals are plain numbers here, since the core imports this module.
    warning_signal: int = 10
    min_margin: float = 0.0
    exit_grace: float = 30.0
    max_requeues: int = 100
    max_stalled_attempts: int = 3
    via: str = "auto"
    restart_delay: float = 10.0
    requeue_on_exit: frozenset[int] = frozenset()
    notify_signal: int | None = None
    run_id: str | None = None
    state_dir: str | None = None
    hooks: bool = True
    on_change: str = "fresh"
    recover: bool = False
    # None for auto, and infinite for off.
    save_every: float | None = None
    hang_timeout: float | None = None
    # The mean time between failures, until the run's own history tells.
    mtbf: float = 8 * 3600.0
    alert: str = ""
    # The pattern of the files that the program saves by itself.
    checkpoints: str = ""
    # `rehearse` ends a command that nothing has protected by then.
    start_within: float = math.inf
    # What `rehearse --compare` asks of this attempt's client.
    compare: str = ""


def parse_duration(value: str) -> float:
    """Seconds in `90s`, `1h30m`, `2 min`, or Slurm's `MM:SS`, `HH:MM:SS` and `D-HH[:MM[:SS]]`."""
    text = value.strip().lower()
    if text == "0":
        return 0.0
    if (slurm := _SLURM.fullmatch(text)) and not text.isdigit():
        parts = [int(part) for part in slurm[2].split(":")]
        scales = (3600, 60, 1) if slurm[1] or len(parts) == 3 else (60, 1)
        return float(int(slurm[1] or 0) * 86400 + sum(part * scale for part, scale in zip(parts, scales)))
    if 0 < len(text) < 100 and not _PART.sub("", text):
        return sum(float(number) * _UNITS[unit[0]] for number, unit in _PART.findall(text))
    raise ValueError(f"{value[:40]!r} is not a duration; give it a unit (90s, 5m, 1h30m) or colons (1:30:00)")


def parse_optional_duration(value: str) -> float:
    return 0.0 if value.strip().lower() in _OFF else parse_duration(value)


def parse_period(value: str) -> float | None:
    """`auto`, a duration, or `off`."""
    if value.strip().lower() in ("auto", "on", "yes", "true"):
        return None
    try:
        return parse_optional_duration(value) or math.inf
    except ValueError as error:
        raise ValueError(f"{error}, or write auto or off") from None


def parse_mtbf(value: str) -> float:
    if (seconds := parse_duration(value)) < 1:
        raise ValueError(f"{value[:40]!r} leaves no time to train; give the usual time between failures, as in 8h")
    return seconds


def parse_restart_delay(value: str) -> float:
    """0 for off. Slurm drops a wait that is over before the job's clean-up, so `0s` is the shortest that holds."""
    return 0.0 if value.strip().lower() in _OFF else max(parse_duration(value), _SHORTEST_RESTART_SECONDS)


def parse_statuses(value: str) -> frozenset[int]:
    """Exit statuses such as `42`, `3,99` or `130-140`."""
    found: set[int] = set()
    for part in value.replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", part)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 255:
            raise ValueError(f"{part[:40]!r} is not a failing exit status; list numbers from 1 to 255, as in 3,99")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(found)


def parse_on_change(value: str) -> str:
    if (choice := value.strip().lower()) not in ("fresh", "resume", "fail"):
        raise ValueError(f"{value[:40]!r} is no answer to a change; choose fresh, resume or fail")
    return choice


def parse_run_id(value: str) -> str:
    if not _RUN_ID.fullmatch(value.strip()):
        raise ValueError(f"{value[:40]!r} cannot name a run; use up to 100 letters, digits, '.', '_' and '-'")
    return value.strip()


def format_duration(seconds: float) -> str:
    """A duration as `parse_duration` reads it."""
    if seconds < 59.95:
        return f"{round(seconds, 1 if seconds >= 1 else 3):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return "".join(f"{count}{unit}" for count, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if count)
