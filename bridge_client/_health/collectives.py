"""What PyTorch knows of this rank's collectives. Nothing here touches the GPU, which may be what hangs."""

from __future__ import annotations

import contextlib
import json
import sys


def ranks() -> int:
    with contextlib.suppress(Exception):
        return int(sys.modules["torch.distributed"].get_world_size())
    return 1


def begun() -> int:
    """Of two ranks in the same step, the one with fewer keeps the other waiting."""
    with contextlib.suppress(Exception):
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    return 0


def are_pending(on_the_gpu: bool) -> bool:
    """Whether one of any group has begun and not ended. NCCL and gloo each have a flight recorder that counts them."""
    with contextlib.suppress(Exception):
        native = sys.modules["torch"]._C._distributed_c10d
        dump = native._dump_nccl_trace_json if on_the_gpu else native._dump_fr_trace_json
        # Without the collectives themselves, whose events it would ask the driver about.
        groups = json.loads(dump(False, False))["pg_status"].values()
        return any(int(one["last_enqueued_collective"]) > int(one["last_completed_collective"]) for one in groups)
    return False
