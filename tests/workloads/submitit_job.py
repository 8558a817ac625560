"""Submits a checkpointable function through submitit, whose own code then calls scontrol in the container."""

import sys
import time

import submitit


class Counter:
    step = 0

    def __call__(self):
        print(f"counting from {self.step}", flush=True)
        if self.step:
            return
        while True:
            self.step += 1
            time.sleep(0.05)

    def checkpoint(self):
        print(f"saving step {self.step}", flush=True)
        return submitit.helpers.DelayedSubmission(self)


executor = submitit.SlurmExecutor("logs", python=f"{sys.argv[1]} python3")
# The job's script starts again under the agent.
setup = ['[ -n "$REQUEUE_BRIDGE_SOCKET" ] || exec bridge-agent run -- bash "$0"']
executor.update_parameters(time=60, setup=setup, stderr_to_stdout=True)
print(executor.submit(Counter()).job_id)
