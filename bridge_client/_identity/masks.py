"""Finds the parts of a text that belong to this attempt, such as its time or the job's id.

It goes by their values, never by their looks: `20240101` is a date, but no time within this attempt.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import stat
import time
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

from bridge_client._protocol import environment
from bridge_client._protocol.fingerprints import FILE, JOB, NODE, PORT, TEMPORARY, TIME, UUID, digest, file_form

_MAX_TEXT, _MAX_SPANS = 1000, 6
# The clocks of two nodes differ, and Slurm's is read in whole seconds.
_SLACK = timedelta(seconds=5)
_NODE_VARIABLES = ("SLURMD_NODENAME", "SLURM_JOB_NODELIST", "SLURM_LAUNCH_NODE_IPADDR", "MASTER_ADDR")
_TEMPORARY_VARIABLES = ("TMPDIR", "SLURM_TMPDIR", "TMP", "TEMP")
# As `tempfile` and mktemp(1) name theirs.
_TEMPORARY_NAME = re.compile(r"(?<![^/])tmp([a-z0-9_]{8}|\.[A-Za-z0-9]{10})(?![A-Za-z0-9])")
_RANDOM_END = re.compile(r"(?<=[^/])(\.[A-Za-z0-9]{6,}|[\w-]{8})(?![^/])")
_UUID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(-?)[0-9a-f]{4}\1[147][0-9a-f]{3}\1[89ab][0-9a-f]{3}\1[0-9a-f]{12}", re.I)
_NUMBER = re.compile(r"(?<!\d)(?<!\d\.)\d+(\.\d+)?")
_DAYS = ("%m-%d", "%d-%m", "%b-%d", "%d-%b", "%B-%d", "%d-%B")
# The longest first.
_DATES = (*(one for year in ("%Y", "%y") for day in _DAYS for one in (f"{year}-{day}", f"{day}-{year}")), *_DAYS)
_FRACTION, _NOON = r"(?:[-_.,]?\d{3}(?:\d{3}){0,2}|\.\d+)?", r"(?:[-_ ]?(?P<noon>[AP]M))?"
# After a date, an hour will do. Alone, four digits would be too many things.
_AFTER_A_DATE = rf"(?P<hour>[012]\d)(?:[-_:.h]?(?P<minute>[0-5]\d)(?:[-_:.m]?(?P<second>[0-5]\d){_FRACTION})?)?{_NOON}"
_TIME_ALONE = re.compile(
    rf"(?<![\d.])(?P<hour>[012]\d)(?:[-_:h]|(?=\d{{4}}))(?P<minute>[0-5]\d)(?:[-_:m]?(?P<second>[0-5]\d){_FRACTION})?"
    rf"{_NOON}(?!\d)"
)
# In an attempt of a day, every time of day occurs. So one with no date must be this near to its start, or to now.
_NEAR = timedelta(minutes=2)


class _Span(NamedTuple):
    begin: int
    end: int
    mask: str


def forms(text: str) -> dict[str, str]:
    """Digests of the text with those parts masked, each with the letters of its masks. The first has them all."""
    if len(text) > _MAX_TEXT:
        return {}
    found, spans, written_at = {}, [*_temporary(text), *_nodes(text)], written(text)
    # What was there before the attempt is an input, whatever its name shows. A copy may have kept its mtime.
    if written_at is None or os.stat(text).st_ctime >= _began().timestamp():
        spans += [*(_Span(*one.span(), UUID) for one in _UUID.finditer(text)), *_times(text), *_numbers(text)]
    spans = _apart(spans)[:_MAX_SPANS]
    # One of them may be a constant that only happens to fit this attempt, as today's date.
    for chosen in filter(None, [spans, *([*spans[:at], *spans[at + 1 :]] for at in range(len(spans)))]):
        edges = [0, *(edge for span in chosen for edge in span[:2]), len(text)]
        rest = [text[begin:end] for begin, end in zip(edges[::2], edges[1::2])]
        masks = [span.mask for span in chosen]
        found[digest(rest, masks)[:12]] = "".join(dict.fromkeys(masks))
    if written_at is not None:
        found.update({file_form(path): FILE for path in (os.path.abspath(text), os.path.realpath(text))})
    elif "://" in text:
        found[file_form(text)] = FILE
    return found


def written(path: str) -> float | None:
    """When that file or folder was last written; None for a text that names none."""
    with contextlib.suppress(OSError, ValueError):
        return os.stat(path).st_mtime
    return None


def is_a_clocks_reading(value: float) -> bool:
    """Of those that count from the node's start."""
    now = time.monotonic()
    return now - (time.time() - _began().timestamp()) <= value <= now


def _began() -> datetime:
    return _parsed(os.environ.get(environment.ATTEMPT_BEGAN, "")) - _SLACK


@functools.lru_cache(maxsize=1)
def _parsed(began: str) -> datetime:
    return datetime.fromisoformat(began) if began else datetime.now().astimezone()


def _apart(spans: list[_Span]) -> list[_Span]:
    """Of two that overlap, the one that begins first, or else the longer."""
    kept: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.begin, -span.end)):
        kept += [span] if not kept or kept[-1].end <= span.begin else []
    return kept


def _nodes(text: str) -> Iterator[_Span]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0], *(os.environ.get(name, "") for name in _NODE_VARIABLES)}
    for name in (name for name in names if name and name in text):
        yield from (_Span(*one.span(), NODE) for one in re.finditer(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text))


def _temporary(text: str) -> Iterator[_Span]:
    yield from (_Span(*one.span(), TEMPORARY) for one in _TEMPORARY_NAME.finditer(text))
    roots = {"/tmp", *(os.environ.get(name, "").rstrip("/") for name in _TEMPORARY_VARIABLES)}
    for root in (root for root in roots if root and f"{text}/".startswith(f"{root}/")):
        yield _Span(0, len(root), TEMPORARY)
    # With a prefix of the script's choice, one shows by letting nobody else in; unless no new folder does.
    for found in _RANDOM_END.finditer(text):
        with contextlib.suppress(OSError, ValueError):
            made = os.stat(text[: found.end()])
            is_private = made.st_mode & 0o170777 == stat.S_IFDIR | 0o700 and made.st_ctime >= _began().timestamp()
            if is_private and not re.search(r"^Umask:\s+\d\d77$", Path("/proc/self/status").read_text(), re.M):
                yield _Span(*found.span(), TEMPORARY)


def _numbers(text: str) -> Iterator[_Span]:
    jobs = {*os.environ.get(environment.JOB_IDS, "").split(","), os.environ.get("SLURM_ARRAY_JOB_ID", "")}
    began, now = _began().timestamp(), time.time() + _SLACK.seconds
    for found in _NUMBER.finditer(text):
        # On a new cluster, a job's id is as small as a fold's number.
        if found[0] in jobs and (len(found[0]) > 3 or found[0] != text):
            yield _Span(*found.span(), JOB)
        elif any(began <= float(found[0]) / scale <= now for scale in (1, 1e3, 1e6, 1e9)):
            yield _Span(*found.span(), TIME)
        elif len(found[0]) in (4, 5) and (found[0] == text or text[found.start() - 1] == ":") and found[0] in _ports():
            yield _Span(*found.span(), PORT)


def _ports() -> set[str]:
    return {os.environ.get("MASTER_PORT", ""), *_listening(int(time.monotonic()))}


@functools.lru_cache(maxsize=1)
def _listening(second: int) -> set[str]:
    """The ports of this user's servers on this node, such as the one at which the ranks have met."""
    rows = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows += [line.split() for line in Path("/proc/net", table).read_text().splitlines()[1:]]
    return {str(int(row[1][-4:], 16)) for row in rows if row[3] == "0A" and row[7] == str(os.getuid())}


def _times(text: str) -> Iterator[_Span]:
    if not re.search(r"\d\d", text):
        return
    began, now = _began(), datetime.now(timezone.utc) + _SLACK
    # The batch script's zone, this process's, and UTC.
    for zone in {began.utcoffset(), now.astimezone().utcoffset(), timedelta()}:
        first, last = (one.astimezone(timezone(zone or timedelta())).replace(tzinfo=None) for one in (began, now))
        for days in range((last.date() - first.date()).days + 1):
            day = first.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days)
            dated, alone = _patterns(day)
            yield from (_Span(*one.span(), TIME) for one in dated.finditer(text) if _is_within(day, one, first, last))
            yield from (_Span(*one.span(), TIME) for one in alone.finditer(text))
            for one in _TIME_ALONE.finditer(text):
                starts = (first, last - _NEAR, last - timedelta(seconds=_age()) - _NEAR / 2)
                if any(_is_within(day, one, max(first, start), start + _NEAR) for start in starts):
                    yield _Span(*one.span(), TIME)


def _is_within(day: datetime, stamp: re.Match[str], first: datetime, last: datetime) -> bool:
    hour = int(stamp["hour"]) % 12 + 12 * (stamp["noon"].upper() == "PM") if stamp["noon"] else int(stamp["hour"])
    at = day + timedelta(hours=hour, minutes=int(stamp["minute"] or 0), seconds=int(stamp["second"] or 0))
    return first - timedelta(seconds=1 if stamp["second"] else 60 if stamp["minute"] else 3600) <= at <= last


def _age() -> float:
    """Of this process, in seconds."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


@functools.lru_cache(maxsize=64)
def _patterns(day: datetime) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For that day with a time, and without."""
    dates = "|".join(day.strftime(one).replace("-", "[-_/. ]?") for one in _DATES)
    date = rf"(?:(?:{day:%A|%a})[-_, ]{{1,2}})?(?<!\d)(?:{dates})"
    return re.compile(rf"{date}(?:[-_/T .]{{0,2}}|[-_ ]at[-_ ]){_AFTER_A_DATE}(?!\d)", re.I), re.compile(
        rf"{date}(?!\d)", re.I
    )
