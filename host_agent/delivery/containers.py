"""The variables that bring the client to the workload: under enroot, Apptainer and SingularityCE, and on bare metal."""

from __future__ import annotations

import csv
import io
import json
import os
import signal
import time
import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from bridge_client._protocol import environment, privacy
from bridge_client._protocol.version import REVISION
from host_agent.core.job import PathGuard
from host_agent.core.state import State
from host_agent.delivery import bundle, shell
from host_agent.errors import AgentError
from host_agent.scheduler import FOLLOWS, KEPT, RESUMES
from host_agent.settings import Settings

# What the variables were before, for the agent of a job that this one submits.
_BEFORE = "REQUEUE_BRIDGE_BEFORE"
# A site may have installed the enroot hook, which knows the bundle by this name and mounts it as `kit`.
_BUNDLE = "REQUEUE_BRIDGE_KIT"
_TORCHRUN_WAIT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
# Apptainer reads both prefixes, its own first. SingularityCE reads only the second.
_RUNTIMES = ("APPTAINER", "SINGULARITY")
_USERS_OWN = (environment.STAGE, environment.CALLBACK, environment.REPLAY, _TORCHRUN_WAIT)


def make_folders(settings: Settings, run_folder: Path) -> Path | None:
    """Where the hooks are on: the run's folder and the client bundle, which is returned."""
    if not settings.hooks:
        return None
    privacy.make_run_folder(run_folder)
    # The start-up code stands alone, and would make this one with the script's umask.
    privacy.make(run_folder / "starts")
    privacy.tighten(run_folder / "starts")
    return bundle.build(run_folder.parents[1], _without_outer_agent(os.environ))


def workload_environ(
    state: State, command: Sequence[str], reports: Path, mailbox: Path, socket: Path, token: str, checkpoint: str | None
) -> dict[str, str]:
    """`reports` lies in the run's folder."""
    run_folder = reports.parent
    settings, run, environ = state.setup.settings, state.run, _without_outer_agent(os.environ)
    # A job that the workload submits is a run of its own.
    for name in (FOLLOWS, RESUMES, "REQUEUE_BRIDGE_RUN_ID", "REQUEUE_BRIDGE_CHECKPOINTS", environment.COMPARE):
        environ.pop(name, None)
    for prefix in ("", *(f"{one}ENV_" for one in _RUNTIMES)):
        environ.pop(prefix + environment.CHECKPOINT, None)
    environ.update({name.removeprefix(KEPT): environ.pop(name) for name in list(environ) if name.startswith(KEPT)})
    inherited = set(environ)
    if settings.notify_signal is None:
        # One rank's death would leave the others in a collective. Programs that we notify exit one by one as they save.
        environ.setdefault("SLURM_KILL_BAD_EXIT", "1")
    if run.attempts[1:]:
        environ.setdefault("SLURM_OPEN_MODE", "a")
    # After a SIGTERM, torchrun would kill a save in 30 s, whatever time the job has left.
    environ.setdefault(_TORCHRUN_WAIT, "3600")
    ours = {
        environment.SOCKET: str(socket),
        environment.MAILBOX: str(mailbox),
        environment.TOKEN: token,
        environment.REVISION: str(REVISION),
        environment.JOB_IDS: ",".join(state.job.ids),
        environment.RUN: run.id,
        environment.RUN_BEGAN: run.began,
        environment.ATTEMPT: str(run.attempts[-1].number),
        environment.ATTEMPT_BEGAN: datetime.fromtimestamp(min(state.job.start, time.time())).astimezone().isoformat(),
        environment.LAUNCH: str(run.attempts[-1].launch),
        environment.REPORTS: str(reports),
        environment.PATIENCE: "auto" if settings.hang_timeout is None else str(settings.hang_timeout),
        environment.RECOVERS: str(int(settings.recover)),
        environment.SIGNAL: signal.Signals(settings.warning_signal).name,
        environment.RUN_FOLDER: str(run_folder),
        environment.HOST_ROOT: environment.root_identity(),
        **({environment.COMPARE: settings.compare} if settings.compare else {}),
        **({environment.CHECKPOINT: checkpoint} if checkpoint else {}),
    }
    try:
        folder = make_folders(settings, run_folder)
        hooks = _hooks(environ, ours, folder) if folder else {}
        # Only bash takes BASH_ENV out of the environment again.
        guard = state.setup.script.path_guard if os.path.basename(command[0]) == "bash" else PathGuard.NONE
        on_this_node = shell.first_node(folder, socket.parent, environ, guard) if folder else {}
    except OSError as error:
        raise cannot_write(run_folder.parents[1], error) from None
    ours.update({_BUNDLE: str(folder)} if folder else {})
    ours.update({name: environ[name] for name in _USERS_OWN if name in environ})
    # These pass `--containall`. Apptainer expands `$` in their values.
    ours.update({f"{one}ENV_{name}": value.replace("$", r"\$") for one in _RUNTIMES for name, value in ours.items()})

    exported = environ.get("SLURM_EXPORT_ENV", "ALL")
    if "ALL" not in exported.upper().split(","):
        # Under `#SBATCH --export=NONE` srun passes on only what is named. Names alone, as programs log SLURM_*.
        names = [*ours, *hooks]
        hooks["SLURM_EXPORT_ENV"] = ",".join(names if exported.upper() in ("NONE", "NIL") else [exported, *names])
    hooks.update(on_this_node)
    before = {name: (environ.get(name), value) for name, value in hooks.items()}
    added = " ".join(sorted({*environ, *hooks} - inherited))
    return {**environ, **ours, **hooks, _BEFORE: json.dumps(before), "REQUEUE_BRIDGE_ADDED": added}


def cannot_write(state_dir: Path, error: OSError) -> AgentError:
    return AgentError(f"cannot write to {state_dir} ({error.strerror}); make room, or choose another --state-dir")


def _without_outer_agent(inherited: Mapping[str, str]) -> dict[str, str]:
    environ = dict(inherited)
    for name, (before, after) in json.loads(environ.pop(_BEFORE, "{}")).items():
        # What the submitting script changed since is its own.
        if environ.get(name) == after:
            environ[name] = before
    return {name: value for name, value in environ.items() if value is not None}


def _hooks(environ: Mapping[str, str], ours: Mapping[str, str], folder: Path) -> dict[str, str]:
    client = shell.client_path(folder, environ)
    hooks = {
        "ENROOT_CONFIG_PATH": str(folder / "enroot"),
        "PYTHONPATH": os.pathsep.join(filter(None, [environ.get("PYTHONPATH"), client])),
        "REQUEUE_BRIDGE_CLIENT_PATH": client,
    }
    for name, other in (_RUNTIMES, _RUNTIMES[::-1]):
        # With the same value in both, Apptainer has nothing to warn of.
        users = environ.get(f"{name}_MOUNT", environ.get(f"{other}_MOUNT", ""))
        hooks[f"{name}_MOUNT"] = _apptainer_mounts(users, folder, ours)
    if "PYTHONHASHSEED" not in environ:
        # The order of a set of strings is part of the random start: scripts take vocabularies and splits from it.
        seed = zlib.crc32(f"{ours[environment.RUN]} {ours[environment.RUN_BEGAN]}".encode())
        hooks.update({f"{prefix}PYTHONHASHSEED": str(seed) for prefix in ("", *(f"{one}ENV_" for one in _RUNTIMES))})
    return hooks


def _apptainer_mounts(users: str, folder: Path, ours: Mapping[str, str]) -> str:
    """Apptainer has no hooks, and fails where a source is missing: so the socket's parent, which every node has."""
    root, run_folder = environment.MOUNT, ours[environment.RUN_FOLDER]
    read_only = {folder: f"{root}/kit", folder / "apptainer.sh": "/.singularity.d/env/99-requeue-bridge.sh"}
    writable = {Path(ours[environment.SOCKET]).parent.parent: f"{root}/shm", Path(run_folder): run_folder}
    rows = list(filter(None, csv.reader(io.StringIO(users))))
    rows += ([f"source={source}", f"destination={target}", "ro"] for source, target in read_only.items())
    rows += ([f"source={source}", f"destination={target}"] for source, target in writable.items())
    # Apptainer wants every row equally long, and a field may be repeated.
    text, width = io.StringIO(), max(map(len, rows)) + 1
    csv.writer(text, lineterminator="\n").writerows(row + ["type=bind"] * (width - len(row)) for row in rows)
    return text.getvalue().rstrip("\n")
