"""Runs the workloads that meet with mishaps, under the agent and without Slurm."""

import json
import re
import sys

from . import tools
from .agent import records, run

LOOP, FIT = ((sys.executable, tools.CHECKOUT / f"tests/workloads/night_{name}.py") for name in ("loop", "fit"))


def results(text):
    return set(re.findall(r"^result (\S+)", text, re.MULTILINE))


class Night:
    def __init__(self, folder, options, *command, before=(), env=None):
        agent = ("bridge-agent", "rehearse", "--stop-after=never", "--finish", *options.split())
        done = run(*before, *agent, "--", *command, cwd=folder, env=env, timeout=400)
        self.folder, self.status, self.out, self.log = folder, done.returncode, done.stdout, done.stderr
        self.results = results(done.stdout)
        self.launches = len(records(folder, "relaunch")) + len(records(folder, "start"))
        self.failures = records(folder, "failure")

    def history(self):
        """As text and as JSON."""
        command = ("bridge-agent", "history", records(self.folder, "start")[0]["run"])
        return run(*command, cwd=self.folder).stdout, json.loads(run(*command, "--json", cwd=self.folder).stdout)


def logged(*command):
    """With the agent's output in a file, as in a job. It goes in `before`."""
    return ("sh", "-c", '"$@" 2> log; status=$?; cat log >&2; exit $status', "-", *command)
