"""Whether a failure is the script's fault or the node's, by its text and by what `nvidia-smi` says."""

from __future__ import annotations

import enum
import re

from host_agent.core.events import Complaint
from host_agent.core.records import Failure, Fault
from host_agent.core.state import State


class Blame(enum.Enum):
    SCRIPT = "it would be the same on any node"
    UNKNOWN = "nothing points to the node"
    EITHER = "a bug and a bad node both look like this"
    NODE = "a GPU, or its driver, is broken"


# The words are CUDA's, its libraries' and the kernel's. That a message names a device, or NCCL, says nothing: most
# such errors are bugs, and PyTorch adds the same advice to all of them.
_BROKEN_GPU = re.compile(
    r"(?-i:\b(ECC|Xid)\b)|fallen off the bus|GPU is lost|GPU requires reset|busy or unavailable|uncorrectable NVLink"
    r"|determine the device handle|CUDA unknown error|driver initialization failed|system not yet initialized",
    re.IGNORECASE,
)
_NO_MEMORY = re.compile(r"out of memory|OutOfMemory|_ALLOC_FAILED", re.IGNORECASE)
_BUG = re.compile(
    r"device-side assert triggered|on (the same|different) devices?|cuda:\d+ and (cpu|cuda)|cpu and cuda:\d"
    r"|invalid (device ordinal|configuration argument)|Duplicate GPU|ncclInvalid",
    re.IGNORECASE,
)
# As also in a job that has asked for none, or in a container that was given none.
_NO_GPU = re.compile(
    r"No (CUDA|HIP) GPUs|no (CUDA|ROCm)-capable device|no NVIDIA driver|no GPUs found|No supported gpu backend"
    r"|cuda\.is_available|CUDA_ERROR_NO_DEVICE|invalid device ordinal|your machine only has",
    re.IGNORECASE,
)
_EITHER = re.compile(
    r"\b(CUDA|HIP|cuDNN|NCCL) (error|failure)|CUDA_ERROR_|(CUBLAS|CUDNN)_STATUS_|nccl\w+Error|NCCL.*time(d )?out|NVLink"
    r"|hardware|I/O error|Input/output error|Stale file|No space left",
    re.IGNORECASE,
)


def of(failure: Failure) -> Blame:
    text = failure.text
    if failure.shared:
        return Blame.SCRIPT
    if _BROKEN_GPU.search(text):
        return Blame.NODE
    if _NO_MEMORY.search(text) or _BUG.search(text):
        return Blame.SCRIPT
    is_plain = failure.fault is Fault.EXCEPTION and not (_EITHER.search(text) or _NO_GPU.search(text))
    return Blame.UNKNOWN if is_plain else Blame.EITHER


def upheld(state: State) -> list[Complaint]:
    """`nvidia-smi` itself may be broken, and a GPU may be shared by design. So an old complaint needs a witness."""
    return [one for one in state.launch.complaints or () if not one.is_old or _explains(state, one)]


def unfit_nodes(state: State) -> str:
    return ",".join(sorted({one.node for one in upheld(state)}))


def _explains(state: State, complaint: Complaint) -> bool:
    failure = state.launch.failure
    if failure is None or state.run.attempts[-1].progressed or failure.node not in ("", complaint.node):
        return False
    if _BROKEN_GPU.search(complaint.text) and failure.step is None:
        # No broken nvidia-smi says that, and a script has many ways to fail at its start for want of a GPU.
        return True
    sign = _NO_MEMORY if complaint.is_occupied else _NO_GPU
    in_host_memory = failure.fault is Fault.SIGNAL
    return of(failure) is Blame.NODE or bool(sign.search(failure.text) and not (failure.shared or in_host_memory))
