"""The random state that no checkpoint can hold: cuDNN's, for the dropout between the layers of an LSTM, GRU or RNN."""

from __future__ import annotations

import gc
import sys
from typing import Any


def lost_dropout(model: Any = None) -> list[str]:
    """Why a resume is approximate, if so. With no `model`, any in the process counts."""
    if not (torch := sys.modules.get("torch")) or not (torch.backends.cudnn.enabled and torch.cuda.is_initialized()):
        return []
    if not torch.backends.cudnn.is_available():
        return []
    # Not `isinstance`, which asks each object for its class, and so would wake proxies.
    layers = gc.get_objects() if model is None else model.modules()
    recurrent = (one for one in layers if issubclass(type(one), torch.nn.RNNBase))
    # While the whole is in evaluation mode, as it may be before its first step, a layer's own mode says nothing.
    kinds = {
        type(one).__name__
        for one in recurrent
        if one.dropout and one.num_layers > 1 and any(weight.is_cuda for weight in one.parameters())
        if one.training or model is None or not model.training
    }
    remedy = "use single layers with nn.Dropout between them"
    return [f"cuDNN seeds the dropout inside {kind} anew ({remedy})" for kind in sorted(kinds)]
