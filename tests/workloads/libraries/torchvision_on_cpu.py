"""Import this before torchvision. PyPI's build loads its compiled operators only beside a CUDA build of PyTorch.

Its transforms and classifiers use none of them, but its import fails unless these two are at least declared.
"""

import torch

for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
