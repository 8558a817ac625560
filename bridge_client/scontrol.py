"""A stand-in `scontrol` for images that have none, and code that already calls it."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Sequence

from bridge_client import cli
from bridge_client._protocol import environment
from bridge_client._protocol.errors import BridgeError
from bridge_client._protocol.text import say
from bridge_client._transport import calls

MAX_HOSTS = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if len(words) == 2 and words[0].lower() == "requeue":
            _requeue(words[1])
        elif 2 <= len(words) <= 3 and " ".join(words[:2]).lower() in ("show hostname", "show hostnames"):
            hosts = words[2] if len(words) == 3 else os.environ.get("SLURM_JOB_NODELIST", "")
            print(*expand(hosts), sep="\n")
        else:
            raise BridgeError(
                "this is requeue-bridge's stand-in, which knows only `requeue $SLURM_JOB_ID` and `show hostnames`; "
                "run other commands outside the container"
            )
    except BridgeError as error:
        say(error, "scontrol")
        return 1
    return 0


def _requeue(job: str) -> None:
    cli.require_agent()
    target = calls.get_status().job_id
    if job not in (target, *os.environ.get(environment.JOB_IDS, "").split(",")):
        raise BridgeError(f"the stand-in requeues only its own job, {target}, and not {job}; pass $SLURM_JOB_ID")
    reply = calls.request_requeue(environment.stage_name(None), {})
    if not reply.accepted:
        raise BridgeError(f"no requeue: {reply.message}")


def expand(hostlist: str) -> list[str]:
    """The names in a Slurm host list such as `gpu[01-03,07],login`."""
    name = r"(?:[^\[\],\s]|\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\])+"
    if not hostlist.strip() or re.sub(name, "", hostlist).strip(", \t\n"):
        raise BridgeError(f"{hostlist[:40]!r} is not a host list; pass $SLURM_JOB_NODELIST")
    hosts: list[str] = []
    for pattern in re.findall(name, hostlist):
        parts = [_numbers(part[1:-1]) if part.startswith("[") else [part] for part in re.split(r"(\[.*?\])", pattern)]
        hosts += map("".join, itertools.islice(itertools.product(*parts), MAX_HOSTS + 1))
        if len(hosts) > MAX_HOSTS:
            raise BridgeError(f"the host list has more than {MAX_HOSTS} names; check its ranges")
    return hosts


def _numbers(ranges: str) -> list[str]:
    found: list[str] = []
    for one in ranges.split(","):
        low, _, high = one.partition("-")
        if int(high or low) < int(low):
            raise BridgeError(f"the range {one} runs backwards; turn it round")
        found += (
            str(number).zfill(len(low))
            for number in range(int(low), int(high or low) + 1)[: MAX_HOSTS + 1 - len(found)]
        )
    return found
