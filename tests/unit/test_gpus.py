"""Whose fault an error of a GPU is, what nvidia-smi's answers mean, and what the core makes of both."""

import json
import os
import subprocess
import sys
import time

import pytest

from bridge_client._protocol.files import JSON_BYTES, ExitRecord
from bridge_client._protocol.work import Work
from bridge_client._startup.uncaught import text_of
from host_agent.core import blame, calls
from host_agent.core import events as e
from host_agent.core.blame import Blame
from host_agent.core.records import Checkpoint, Failure, Fault
from host_agent.core.state import Phase
from host_agent.runtime import first_error
from host_agent.scheduler import gpus
from tests.rig.tools import CHECKOUT
from tests.unit.test_night import JOB, Night

ADVICE = """
Search for `cudaError' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html for more information.
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""
NCCL = (
    f"NCCL error in: /{'long/' * 40}NCCLUtils.cpp:77, unhandled cuda error (run with NCCL_DEBUG=INFO for details), "
    "NCCL version 2.27.5\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)
ECC, BUSY = "CUDA error: uncorrectable ECC error encountered", "CUDA error: device(s) is/are busy or unavailable"
ASSERT, NO_MEMORY = "CUDA error: device-side assert triggered", "CUDA out of memory. Tried to allocate 2.00 GiB"
ERRORS = {
    ASSERT + ADVICE: Blame.SCRIPT,
    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!": Blame.SCRIPT,
    NO_MEMORY: Blame.SCRIPT,
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": Blame.SCRIPT,
    NCCL + "Cuda failure 2 'out of memory'": Blame.SCRIPT,
    NCCL + "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 7000": Blame.SCRIPT,
    "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same": Blame.UNKNOWN,
    "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()": Blame.UNKNOWN,
    "'Graph' object has no attribute 'node' in /data/ecc/gpu.py": Blame.UNKNOWN,
    "CUDA error: an illegal memory access was encountered" + ADVICE: Blame.EITHER,
    "No CUDA GPUs are available": Blame.EITHER,
    "[Errno 5] Input/output error": Blame.EITHER,
    ECC + ADVICE: Blame.NODE,
    BUSY + ADVICE: Blame.NODE,
    "GPU has fallen off the bus": Blame.NODE,
    NCCL + "Cuda failure 214 'uncorrectable ECC error encountered'": Blame.NODE,
}


def raised(text, **more):
    return Failure("", Fault.EXCEPTION, text_of(RuntimeError(text)), **{"node": "a", **more})


@pytest.mark.parametrize("text", ERRORS, ids=range(len(ERRORS)))
def test_whose_fault_an_error_is_from_a_report_and_from_the_log(text):
    log = f'Traceback (most recent call last):\n  File "train.py", line 1\nRuntimeError: {text}\n'
    assert blame.of(raised(text)) is blame.of(first_error.find([], log, 1, 0.0)) is ERRORS[text]


@pytest.mark.parametrize("text", [ASSERT, ECC])
def test_an_abort_is_the_fault_of_the_error_behind_it(text):
    log = f"  what():  [PG ID 0 Rank 0] Process group watchdog thread terminated with exception: {text}{ADVICE}"
    assert blame.of(first_error.find([], log, 134, 0.0)) is ERRORS[text + ADVICE]


def test_torchruns_table_names_the_host():
    table = "Root Cause (first observed failure):\n[0]:\n  time : 1\n  host : b\n  rank : 9 (local)\n  exitcode : -11"
    assert str(first_error.find([], table, 1, 0.0)) == "rank 9 on b: it was killed by SIGSEGV"


@pytest.mark.parametrize("letter", "xé😀")
def test_any_error_fits_in_an_exit_record(letter):
    record = ExitRecord(0, "n" * 64, 1, error=text_of(ValueError(letter * 9999)), claim="c" * 40)
    assert letter * 250 in record.error and len(json.dumps(vars(record))) <= JSON_BYTES


def ask(folder, state, visible="1,2", seconds=60, **options):
    (folder / os.uname().nodename).write_text(state)
    environ = {"GPU_STATES": folder, "CUDA_VISIBLE_DEVICES": visible}
    output = subprocess.run(gpus.command("7", seconds), env=environ, capture_output=True, text=True, check=True).stdout
    return "".join(one.text for one in gpus.findings(output, **options).values() if one)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setenv("PATH", f"{CHECKOUT}/tests/workloads/gpu_tools:{os.path.dirname(sys.executable)}")


@pytest.mark.parametrize(
    ("state", "complaint"),
    [
        ("lost 2", "GPU 0000:02:00.0: GPU is lost. (status 15)"),
        ("reset 1", "[GPU requires reset]"),
        ("no-driver", "(status 9)"),
        ("occupied 2", "GPU-a2 is not free: 70000 of 81920 MiB are in use, by process 4194000"),
        ("leaked", "by no process that nvidia-smi lists"),
        ("locked", "GPU-a1 is not free"),
    ],
)
def test_an_unfit_gpu(stand_in, tmp_path, state, complaint):
    assert complaint in ask(tmp_path, state)


@pytest.mark.parametrize(
    "state", ["nothing", "lost 0", "occupied 3", "neighbour", "display", "mps", "mig", "inforom", "no-library"]
)
def test_no_complaint(stand_in, tmp_path, state):
    assert not ask(tmp_path, state) and (tmp_path / "asked").read_text().endswith(" 1,2\n")


def test_no_complaint_of_mig_devices_or_shards(stand_in, tmp_path):
    assert not ask(tmp_path, "mig", visible="MIG-b0") and not ask(tmp_path, "mig", visible="6")
    assert not ask(tmp_path, "occupied", are_shared=True) and ask(tmp_path, "lost", are_shared=True)


def test_an_nvidia_smi_that_does_not_answer(stand_in, tmp_path):
    began = time.monotonic()
    assert ask(tmp_path, "stuck", seconds=2) == "nvidia-smi does not answer" and time.monotonic() < began + 30


def test_each_node_is_asked_for_all_that_the_job_has_there():
    lines = {
        "a[1-2]": "gpu:4(IDX:0-3)",
        "b": "gpu:a100:3(IDX:0-2),nic:1,gpu:v100:1(IDX:3)",
        "c": "shard:2(2/8)",
        "d": "",
    }
    details = "".join(f"     Nodes={nodes} CPU_IDs=0-1 Mem=2000 GRES={gres}\n" for nodes, gres in lines.items())
    assert gpus.allocation(details) == {"gpu:4": ["a[1-2]", "b"], "shard:2": ["c"]}


class GpuNight(Night):
    def __init__(self, run=None, **settings):
        super().__init__(run, recover=True, **settings)
        self.state = self.state._replace(setup=self.state.setup._replace(has_gpus=True))

    def trains(self, step):
        self.opens().beats(Work.STEP, step=step)
        self.feed(calls.Saved(Checkpoint("", "", f"/{step}", step)))
        self.status(calls.Goodbye)
        return self

    def fails(self, failure, *complaints, can_leave=True):
        """What comes of it: another launch, the nodes that are left, or the end."""
        self.feed(e.Exited(1, len(self.state.launches)))
        self.is_torn_down(failure=failure)
        while self.state.phase not in (Phase.RUNNING, Phase.CHECKING, Phase.DONE):
            if (task := self.state.awaited) is None:
                self.feed(e.Timer.RETRY)
            else:
                self.answer(job=JOB, complaints=complaints, excluded=getattr(task, "node", "") * can_leave)
        return {Phase.RUNNING: "again", Phase.DONE: "end"}.get(self.state.phase, self.state.launch.excluded)


LOST, OLD = e.Complaint("a", "lost"), e.Complaint("a", "lost", is_old=True)
TAKEN = e.Complaint("a", "taken", is_occupied=True, is_old=True)


@pytest.mark.parametrize("text", [ASSERT, NO_MEMORY])
def test_a_bug_on_a_gpu_costs_no_node_at_one_step_or_at_many(text):
    night = GpuNight()
    assert [night.trains(step).fails(raised(text)) for step in (1, 2, 3, 4, 4, 4)] == ["again"] * 5 + ["end"]


def test_a_gpu_gets_over_one_error_and_not_two():
    night = GpuNight()
    assert [night.trains(1).fails(raised(ECC)), night.fails(raised(BUSY))] == ["again", "a"]


def test_a_second_dead_node_does_not_get_the_blame_put_on_the_script():
    first = GpuNight()
    assert [first.trains(1).fails(raised("KeyError")), *(first.fails(raised(BUSY)) for _ in "12")][-1] == "a"
    assert GpuNight(first.state.run).fails(raised(BUSY, node="b")) == "b"


@pytest.mark.parametrize("complaints", [(), (LOST,)])
def test_with_nowhere_to_go_a_dead_gpu_gets_three_tries(complaints):
    night = GpuNight()
    assert [night.fails(raised(BUSY), *complaints, can_leave=False) for _ in "123"] == ["again", "again", "end"]


def test_an_error_that_all_nodes_have_at_their_start_is_the_scripts():
    assert GpuNight().fails(raised(BUSY, shared=True)) == "end"


def test_all_nodes_that_fail_the_check_are_left_together():
    assert GpuNight().trains(1).fails(raised("KeyError"), e.Complaint("c", "lost"), LOST) == "a,c"


@pytest.mark.parametrize(
    ("text", "complaint", "outcome"),
    [
        ("KeyError", OLD, "end"),
        (NO_MEMORY, OLD, "end"),
        ("AssertionError", e.Complaint("a", "GPU is lost", is_old=True), "a"),
        ("No CUDA GPUs are available", OLD, "a"),
        (ASSERT, TAKEN, "end"),
        (NO_MEMORY, TAKEN, "a"),
    ],
)
def test_an_old_complaint_counts_only_where_it_explains_the_failure(text, complaint, outcome):
    assert GpuNight().fails(raised(text), complaint) == outcome


def test_a_complaint_that_the_run_has_trained_through_is_none():
    assert GpuNight().trains(1).fails(raised(NO_MEMORY), TAKEN) == "again"


def test_a_node_is_not_left_where_that_would_end_the_run():
    assert GpuNight(max_requeues=0).trains(1).fails(raised("KeyError"), LOST) == "again"
