import os

import pytest

from tests.rig.agent import Agent


@pytest.fixture(autouse=True)
def environment_of_no_job():
    """Also undoes what a test, or Lightning, sets."""
    before = dict(os.environ)
    for name in before:
        if name.startswith(("SLURM_", "REQUEUE_BRIDGE_")):
            del os.environ[name]
    yield
    os.environ.clear()
    os.environ.update(before)


class InProcessAgent(Agent):
    """The test's own process is the workload."""

    def join(self):
        os.environ.update(self.environ)
        return self

    def next_attempt(self, status=75):
        self.exit(status)
        self.join()

    def submitted_again(self, start_agent, *options):
        """Let the run finish, and give the agent of a new job that takes it up."""
        assert self.finish() == 0
        again = start_agent(f"--run-id={self.records('start')[0]['run']}", *options)
        again.attempt = self.attempt
        return again.join()


@pytest.fixture
def start_agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agents = []

    def start(*options, folder=tmp_path, **more):
        folder.mkdir(exist_ok=True)
        agents.append(InProcessAgent(folder, *options, **more))
        return agents[-1]

    yield start
    for agent in agents:
        agent.close()


@pytest.fixture
def agent(start_agent):
    """Status 99 stands for a kill that the run is continued after."""
    return start_agent("--max-requeues=9999", "--max-stalled-attempts=9999", "--requeue-on-exit=99").join()
