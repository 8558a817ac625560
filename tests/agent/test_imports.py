"""What a job's agent loads."""

import os
import sys

from tests.rig.agent import run

# `main` leaves by `os._exit`.
AGENT = """
import os, sys
from host_agent import cli

def leave(status, really=os._exit):
    print(*sys.modules, flush=True)
    really(status)

os._exit = leave
cli.main()
"""
# Knows one running job, with no time limit. Its record has a mark after each field, which `-O` names.
SQUEUE = f"""#!{sys.executable}
import os, sys
job = dict(JobID=7, UserID=os.getuid(), State="RUNNING", Requeue=1, RestartCnt=0, WorkDir=os.environ["HOME"])
if "-O" in sys.argv:
    fields = (field.split(":") for field in sys.argv[-1].split(","))
    print("".join(str(job.get(name, "N/A")) + mark for name, mark in fields))
"""


def test_a_whole_attempt_loads_neither_the_login_nodes_commands_nor_the_rehearsal(tmp_path):
    for name, text in {"squeue": SQUEUE, "scontrol": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.defpath])
    env = {"SLURM_JOB_ID": "7", "PATH": path, "HOME": str(tmp_path)}
    done = run(sys.executable, "-c", AGENT, "run", "--", "bridge-requeue", "status", cwd=tmp_path, env=env, timeout=60)
    assert done.returncode == 0 and "finished: the command exited" in done.stderr, done.stderr
    folders = {name.split(".")[1] for name in done.stdout.split() if name.startswith("host_agent.")}
    assert "runtime" in folders and not folders & {"commands", "rehearsal"}
