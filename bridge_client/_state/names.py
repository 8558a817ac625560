"""Which fields a digest of data passes over, since they often change between attempts; and whose a class is.

Checkpoints hold such digests, so the patterns must stay as they are. They excuse nothing: a fit's fingerprint compares
what they pass over one by one.
"""

from __future__ import annotations

import functools
import os
import re
import time

from bridge_client._startup import start

_ANY_VALUE = re.compile(
    start.LIMITS
    + r"|(^|_)(run|job|exp|experiment|task|trial|study|array|session|process|wandb|mlflow)_?(id|uid|uuid|hash)$"
    r"|(^|_)(timestamp|datetime|date|pid|port|hostname|restart_count|restarts|attempt|password|secret|api_key)$"
    r"|(^|_)(start|started|created|launch|submit|end)_(time|at)$|(^|_)(sleep|pause|timeout|deadline)(_|$)"
    r"|^(time|now|id|uuid|host|started|version|(local|global|node)_rank|device|gpus?|gpu_ids|verbose|quiet)$"
    r"|^(slurm|master|wandb|mlflow|resume)(_|$)|^(pin_memory|persistent_workers|prefetch_factor)$"
    r"|^(strategy|accelerator|save_top_k|save_last|enable_progress_bar)$|^(log|print|save|ckpt|checkpoint)_(every|interval|freq)"
)
_PLACE = re.compile(r"(^|_)(path|dir|directory|folder|root|file|filename|url|uri|ckpt|checkpoint)s?$|[a-z]dir$")
# Under these names, `org/model` and `bert-base` choose from a hub.
_FROM_A_HUB = re.compile(
    r"(model|backbone|coder|tokenizer|pretrained|teacher|dataset)(_(id|name|checkpoint|name_or_path))?$"
)
_TEXT = re.compile(
    r"(^|_)(run|job|exp|experiment|task|trial|study|project|log|logger|save|output|out|ckpt|checkpoint)"
    r"_?(name|tag|label|title|prefix|suffix|version|group)$|(^|_)token$"
    r"|^(run|job|exp|experiment|project|group|entity|tags?|title|notes?|comment|description|out|o|outputs?|logs?)$"
)
_SECTIONS = re.compile(r"(^|\.)(loggers?|logging|wandb|mlflow|paths|hydra|slurm|launcher)\.")
# Here a `name` chooses what is trained.
_NAMED = re.compile(r"model|arch|backbone|net|optim|sched|loss|criterion|act|coder|head|data|method|algo")
_YEAR = 366 * 86400


def is_lightnings(module_name: str) -> bool:
    return module_name.startswith(("lightning.", "pytorch_lightning.", "lightning_fabric.", "lightning_utilities."))


def extends_lightning(kind: type) -> bool:
    return any(is_lightnings(base.__module__) for base in kind.__mro__)


def is_path(value: object) -> bool:
    """By its spelling alone: whether it exists changes between attempts."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and "/" in value and not _is_hub_id(value))


def _is_hub_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w-]*/[\w.-]+", text)) and not re.search(r"\.[a-z]{2,11}$", text)


def is_time(value: object) -> bool:
    if not isinstance(value, (int, float)) or value < 1e9:
        return False
    return any(abs(value - time.time() * scale) < _YEAR * scale for scale in (1, 10**3, 10**6, 10**9))


def means_nothing(name: str, value: object) -> bool:
    """`name` has a dot after each section that it is in."""
    is_text = isinstance(value, (str, list, tuple)) or value is None
    two_parts = isinstance(value, str) and _is_hub_id(value)
    return _by_name(name, is_text, two_parts) or is_path(value) or is_time(value)


@functools.lru_cache(maxsize=4096)
def _by_name(name: str, is_text: bool, two_parts: bool) -> bool:
    section, _, last = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower().rpartition(".")
    last = last.strip("_")
    if _ANY_VALUE.search(last) or _SECTIONS.search(f"{section}."):
        return True
    if _FROM_A_HUB.search(last) or (last == "name" and _NAMED.search(section)):
        return False
    return two_parts or bool(_PLACE.search(last)) or (is_text and (last == "name" or bool(_TEXT.search(last))))
