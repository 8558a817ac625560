"""`--recover` after real faults, in a process group of one: NCCL on a GPU, and gloo on the CPU."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from host_agent.scheduler import gpus
from tests.gpu.runs import LAST_STEP, TURN, Runner

# The loop saves three steps before its fault.
SAVED = TURN - 3
ERRORS = {
    # The kernel's own line is all that names it, where cuBLAS is the first to notice.
    ("index", "cuda"): r"device-side assert triggered|thread: \[.*Assertion .* failed",
    ("index", "cpu"): "first error: .*index out of range",
    ("memory", "cuda"): "first error: .*CUDA out of memory",
    ("memory", "cpu"): "first error: .*can't allocate memory",
}


@pytest.fixture(scope="module")
def expected(device, deadline, tmp_path_factory):
    runner = Runner(device, tmp_path_factory.mktemp("undisturbed"), deadline)
    steps = runner.undisturbed(runner.script("loop", "--group")).steps()
    assert len(steps) == LAST_STEP
    return steps


def recovered(runner, fault, expected):
    # As in a batch script, the process that fails is not the agent's own child.
    script = [
        "bash",
        "-ec",
        '"$@"; echo the script went on',
        "-",
        *runner.script("loop", "--group", f"--fault={fault}"),
    ]
    run = runner.rehearse(script, "--finish", "--recover")
    # A third launch would mean that the second had found the device unfit for use.
    assert re.findall(r"recovering: launch (\d+)", run.log) == ["2"], run.log
    assert (run.steps(launch=1), run.steps(launch=2)) == (expected[: TURN - 1], expected[SAVED:]), run.log
    assert run.log.count("the script went on\n") == 1, run.log
    return run


@pytest.mark.parametrize("fault", ["index", "memory"])
def test_a_run_recovers_from_an_error_on_the_device(runner, fault, expected):
    """After a device-side assert, NCCL's watchdog may abort the process first, so the first error may be a signal."""
    recovered(runner, fault, expected).expect(ERRORS[fault, runner.device])


def test_a_launch_gets_the_memory_of_one_that_was_killed(runner, expected):
    recovered(runner, "kill", expected).expect("first error: .*(SIGKILL|killed)")


HOLDS = """import sys, torch
hoard = torch.empty(torch.cuda.mem_get_info()[0] * 4 // 5, dtype=torch.uint8, device="cuda")
print(f"GPU-{torch.cuda.get_device_properties(0).uuid}", flush=True)
sys.stdin.read()"""


def test_the_real_nvidia_smi_is_understood(device):
    if device != "cuda" or not shutil.which("nvidia-smi"):
        pytest.skip("this needs a GPU and its nvidia-smi")

    def ask(uuid):
        environ = {**os.environ, "CUDA_VISIBLE_DEVICES": uuid}
        output = subprocess.run(gpus.command("none"), env=environ, capture_output=True, text=True, check=True).stdout
        return output, [one.is_occupied for one in gpus.findings(output).values() if one]

    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", HOLDS], stdin=pipe, stdout=pipe, text=True) as holder:
        output, found = ask(uuid := holder.stdout.readline().strip())
        assert found == [True], output
    output, found = ask(uuid)
    assert not found and "process-status 0" in output, output
    output, found = ask("GPU-00000000-0000-0000-0000-000000000000")
    assert found == [False], output
