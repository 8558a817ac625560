"""The variables through which the agent and the user speak to the client."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path

from bridge_client._protocol.errors import BridgeError

# Set by the agent.
SOCKET = "REQUEUE_BRIDGE_SOCKET"
MAILBOX = "REQUEUE_BRIDGE_MAILBOX"
TOKEN = "REQUEUE_BRIDGE_TOKEN"
JOB_IDS = "REQUEUE_BRIDGE_JOB_IDS"
RUN = "REQUEUE_BRIDGE_RUN"
RUN_BEGAN = "REQUEUE_BRIDGE_RUN_BEGAN"
ATTEMPT = "REQUEUE_BRIDGE_ATTEMPT"
# With the time zone of the batch script, which a container may not share.
ATTEMPT_BEGAN = "REQUEUE_BRIDGE_ATTEMPT_BEGAN"
LAUNCH = "REQUEUE_BRIDGE_LAUNCH"
# The folder for this launch's reports; `--hang-timeout` in seconds, or "auto"; and "1" under `--recover`.
REPORTS = "REQUEUE_BRIDGE_REPORTS"
PATIENCE = "REQUEUE_BRIDGE_PATIENCE"
RECOVERS = "REQUEUE_BRIDGE_RECOVERS"
SIGNAL = "REQUEUE_BRIDGE_SIGNAL"
RUN_FOLDER = "REQUEUE_BRIDGE_RUN_FOLDER"
HOST_ROOT = "REQUEUE_BRIDGE_HOST_ROOT"
REVISION = "REQUEUE_BRIDGE_REVISION"
# Under `--checkpoints`, the newest that is whole.
CHECKPOINT = "REQUEUE_BRIDGE_CHECKPOINT"
COMPARE = "REQUEUE_BRIDGE_COMPARING"

# Set by the user.
STAGE = "REQUEUE_BRIDGE_STAGE"
CALLBACK = "REQUEUE_BRIDGE_CALLBACK"
REPLAY = "REQUEUE_BRIDGE_REPLAY"

# Where the hooks mount things in a container.
MOUNT = "/.requeue-bridge"
MAX_STAGE_BYTES = 80

NO_AGENT = (
    "there is no agent; make the batch script's first line `#!/usr/bin/env -S bridge-agent run -- bash`, "
    "or try it without Slurm: `bridge-agent rehearse -- COMMAND`"
)


_first_token = os.environ.get(TOKEN)


def began_in_this_attempt() -> bool:
    """False in a process that outlives attempts, and so is what starts the work again."""
    return os.environ.get(TOKEN) == _first_token


def is_first_launch() -> bool:
    """Of the whole run."""
    return os.environ[ATTEMPT] == os.environ.get(LAUNCH, "1") == "1"


def job_id() -> str:
    """The Slurm job that this process runs in, or "" where nothing shows it."""
    return os.environ["SLURM_JOB_ID"] if "SLURM_JOB_ID" in os.environ else _job_of_control_group()


@functools.cache
def _job_of_control_group() -> str:
    # `apptainer --containall` drops Slurm's variables, but stays in the job's control group.
    with contextlib.suppress(OSError):
        if found := re.search(r"/job_(\d+)/", Path("/proc/self/cgroup").read_text()):
            return found[1]
    return ""


def task() -> tuple[str, str]:
    """This process's number under srun, and under torchrun."""
    return os.environ.get("SLURM_PROCID", "0"), os.environ.get("RANK", "0")


def agent_present() -> bool:
    """A job submitted from inside another inherits its variables, but that agent is not its own."""
    return bool(os.environ.get(SOCKET)) and job_id() in ("", *os.environ.get(JOB_IDS, "").split(","))


def socket_path() -> str:
    """A container with a /dev/shm of its own has the socket's folder mounted elsewhere."""
    path = Path(os.environ[SOCKET])
    mounted = Path(MOUNT, "shm", *path.parts[-2:])
    return str(mounted if os.path.exists(mounted) else path)


def mailbox() -> str:
    """The folder through which this process must call the agent; "" where it sees the socket, or neither."""
    folder = os.environ.get(MAILBOX, "")
    return folder if not os.path.exists(socket_path()) and os.access(folder, os.W_OK) else ""


def out_of_sight() -> str:
    """What to say where neither can be seen."""
    return (
        f"neither the agent's socket {socket_path()} nor its mailbox {os.environ.get(MAILBOX, '')} can be seen here; "
        "call as the job's owner, during the attempt. Beyond the job's first node, give --state-dir a folder that "
        "all nodes share; in a container that the hooks do not reach, mount that folder at its own path"
    )


def switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if not value:
        return default
    if value in ("1", "on", "yes", "y", "true"):
        return True
    if value in ("0", "off", "no", "n", "false"):
        return False
    raise BridgeError(f"{name}={value!r} is neither on nor off; set it to 1 or 0")


def stage_name(given: str | None) -> str:
    stage = os.environ.get(STAGE, "") if given is None else str(given)
    if len(stage.encode()) > MAX_STAGE_BYTES:
        raise ValueError(f"a stage's name has at most {MAX_STAGE_BYTES} bytes; shorten {stage[:20]!r}...")
    return stage


def root_identity() -> str:
    """Differs between a host and a container on it."""
    root = os.stat("/")
    return f"{root.st_dev}:{root.st_ino}"
