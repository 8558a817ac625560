"""The variables that bring the client to the workload: under enroot, under Apptainer and on bare metal."""

from __future__ import annotations

import csv
import io
import json
import os
import signal
import zlib
from collections.abc import Mapping
from pathlib import Path

from bridge_client import environment
from host_agent.core.state import State
from host_agent.delivery import kit
from host_agent.errors import AgentError
from host_agent.scheduler import FOLLOWS

# What the variables were before, for the agent of a job that this one submits.
_BEFORE = "REQUEUE_BRIDGE_BEFORE"
_KIT = "REQUEUE_BRIDGE_KIT"
_USERS_OWN = (environment.STAGE, environment.CALLBACK, environment.REPLAY)


def workload_environ(state: State, state_dir: Path, socket: Path, token: str) -> dict[str, str]:
    settings, run, environ = state.setup.settings, state.run, _without_outer_agent(os.environ)
    # A job that the workload submits is a run of its own.
    for name in (FOLLOWS, "REQUEUE_BRIDGE_RUN_ID", environment.COMPARE):
        environ.pop(name, None)
    if settings.notify_signal is None:
        # One rank's death would leave the others in a collective. Programs that we notify exit one by one as they save.
        environ.setdefault("SLURM_KILL_BAD_EXIT", "1")
    if run.attempts[-1].number > 1:
        environ.setdefault("SLURM_OPEN_MODE", "a")
    ours = {
        environment.SOCKET: str(socket),
        environment.TOKEN: token,
        environment.JOB_IDS: ",".join(state.job.ids),
        environment.RUN: run.id,
        environment.RUN_BEGAN: run.attempts[0].start.time if run.attempts[0].start else "",
        environment.ATTEMPT: str(run.attempts[-1].number),
        environment.SIGNAL: signal.Signals(settings.warning_signal).name,
        environment.RUN_FOLDER: str(state_dir / "checkpoints" / run.id),
        environment.HOST_ROOT: environment.root_identity(),
        **({environment.COMPARE: settings.compare} if settings.compare else {}),
    }
    try:
        return _equip(environ, ours, state_dir if settings.hooks else None)
    except OSError as error:
        remedy = "make room, or choose another --state-dir"
        raise AgentError(f"cannot write to {state_dir} ({error.strerror}); {remedy}") from None


def _without_outer_agent(inherited: Mapping[str, str]) -> dict[str, str]:
    environ = dict(inherited)
    for name, (before, after) in json.loads(environ.pop(_BEFORE, "{}")).items():
        # What the submitting script changed since is its own.
        if environ.get(name) == after:
            environ[name] = before
    return {name: value for name, value in environ.items() if value is not None}


def _equip(environ: Mapping[str, str], ours: dict[str, str], state_dir: Path | None) -> dict[str, str]:
    """With a `state_dir`, the hooks are on."""
    hooks: dict[str, str] = {}
    if state_dir is not None:
        os.makedirs(ours[environment.RUN_FOLDER], exist_ok=True)
        folder = kit.build(state_dir, environ)
        ours.update({_KIT: str(folder), environment.LENT: str(folder / "lent")})
        hooks["ENROOT_CONFIG_PATH"] = str(folder / "enroot")
        paths = [environ.get("PYTHONPATH"), str(folder / "python"), f"{environment.MOUNT}/kit/python"]
        hooks["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if "PYTHONHASHSEED" not in environ:
            # The order of a set of strings is part of the random start: scripts take vocabularies and splits from it.
            seed = zlib.crc32(f"{ours[environment.RUN]} {ours[environment.RUN_BEGAN]}".encode())
            hooks["PYTHONHASHSEED"] = hooks["APPTAINERENV_PYTHONHASHSEED"] = str(seed)
        hooks["APPTAINER_MOUNT"] = _apptainer_mounts(environ.get("APPTAINER_MOUNT", ""), folder, ours)
    ours.update({name: environ[name] for name in _USERS_OWN if name in environ})
    # These pass `--containall`. Apptainer expands `$` in their values.
    ours.update({f"APPTAINERENV_{name}": value.replace("$", r"\$") for name, value in ours.items()})

    exported = environ.get("SLURM_EXPORT_ENV", "ALL")
    if "ALL" not in exported.upper().split(","):
        # Under `#SBATCH --export=NONE` srun passes on only what is named. Names alone, as programs log SLURM_*.
        names = [*ours, *hooks]
        hooks["SLURM_EXPORT_ENV"] = ",".join(names if exported.upper() in ("NONE", "NIL") else [exported, *names])
    before = {name: (environ.get(name), value) for name, value in hooks.items()}
    return {**environ, **ours, **hooks, _BEFORE: json.dumps(before)}


def _apptainer_mounts(users: str, folder: Path, ours: Mapping[str, str]) -> str:
    """Apptainer has no hooks, and fails where a source is missing: so the socket's parent, which every node has."""
    root, run_folder = environment.MOUNT, ours[environment.RUN_FOLDER]
    read_only = {
        folder: f"{root}/kit",
        folder / "apptainer.sh": "/.singularity.d/env/99-requeue-bridge.sh",
        **{link.resolve(): f"{root}/{link.relative_to(folder)}" for link in folder.glob("lent/*/*")},
    }
    writable = {Path(ours[environment.SOCKET]).parent.parent: f"{root}/shm", Path(run_folder): run_folder}
    rows = list(filter(None, csv.reader(io.StringIO(users))))
    rows += ([f"source={source}", f"destination={target}", "ro"] for source, target in read_only.items())
    rows += ([f"source={source}", f"destination={target}"] for source, target in writable.items())
    # Apptainer wants every row equally long, and a field may be repeated.
    text, width = io.StringIO(), max(map(len, rows)) + 1
    csv.writer(text, lineterminator="\n").writerows(row + ["type=bind"] * (width - len(row)) for row in rows)
    return text.getvalue().rstrip("\n")
