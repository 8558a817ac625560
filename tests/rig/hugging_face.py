"""The variables with which a process finds transformers, and distilgpt2 without a network."""

import os

from . import tools


def environ(*before):
    """`before` are folders of packages that win over the extras."""
    paths = (str(tools.installed(path)) for path in (*before, tools.EXTRAS))
    hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tools.installed(tools.MODELS))}
    return {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_DISABLE_PROGRESS_BARS": "1", **hub}
