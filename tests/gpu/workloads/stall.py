"""`stall.py DEVICE BYTES`: times three ways to save a state of that size. Resumed, it checks the periodic save."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch

from bridge_client import Bridge, Interrupted

DEVICE, TENSORS = sys.argv[1], 40
NUMBERS = int(sys.argv[2]) // TENSORS // 4


def tensor_at(step, number):
    """Each number depends on its place, its tensor and the step, so that a mix of them shows."""
    return torch.arange(NUMBERS, dtype=torch.int32, device=DEVICE) + (number * 1_000_003 + step)


def train():
    for tensor in state.values():
        tensor += 1


def timed(name, work):
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    began = time.perf_counter()
    result = work()
    seconds[name] = time.perf_counter() - began
    return result


def time_the_others():
    """Each is deleted at once, so that the disk needs room for one."""
    import torch.distributed.checkpoint as dcp

    timed("torch.save", lambda: torch.save(state, "plain.pt"))
    with open("plain.pt", "rb") as file:
        timed("an fsync after torch.save", lambda: os.fsync(file.fileno()))
    os.remove("plain.pt")
    writing = timed("DCP's async_save", lambda: dcp.async_save(state, checkpoint_id="dcp"))
    timed("async_save's write, in the background", writing.result)
    shutil.rmtree("dcp")


def save():
    bridge.save_checkpoint(lambda path: torch.save(state, path), step)


with Bridge(keep=1) as bridge:
    if checkpoint := bridge.resume_checkpoint():
        saved = torch.load(checkpoint.path, map_location="cpu", mmap=True)
        right = [name for name in saved if torch.equal(saved[name].to(DEVICE), tensor_at(checkpoint.step, int(name)))]
        found = {"step": checkpoint.step, "right_bytes": sum(saved[name].nbytes for name in right)}
        Path("resumed.json").write_text(json.dumps(found))
    else:
        state, seconds, step = {str(number): tensor_at(0, number) for number in range(TENSORS)}, {}, 0
        time_the_others()
        for name in ("the first periodic save", "the next, which has its buffers"):
            while not bridge.save_requested():
                train()
                step += 1
                time.sleep(0.05)  # in place of real work
            timed(name, save)
        # A save that is still reading the state would now get this step's.
        train()
        Path("saved.json").write_text(json.dumps({"step": step, "seconds": seconds}))
        bridge.request_requeue()
        raise Interrupted
