"""Reads what the trackers have written, with their own readers."""

import json
from pathlib import Path


def curves(folder):
    """By tag, the steps and values that TensorBoard shows. Sorted: it reads the files of one second in any order."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: sorted((one.step, one.value) for one in events.Scalars(tag)) for tag in events.Tags()["scalars"]}


def wandb_runs(folder):
    """By its id, how often each offline run was opened."""
    ids = [path.stem.removeprefix("run-") for path in Path(folder).glob("wandb/offline-run-*/*.wandb")]
    return {one: ids.count(one) for one in ids}


def printed(text):
    """The values that a workload has printed after `tracked`."""
    return [json.loads(line.removeprefix("tracked ")) for line in text.splitlines() if line.startswith("tracked ")]
