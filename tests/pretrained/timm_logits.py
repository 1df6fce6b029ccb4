"""Run by a Python that has timm: saves its logits, and tiny variants with random weights, in a folder."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from timm.models._hub import save_for_hf

PUBLISHED = ("resnet18.a1_in1k", "resnet50.a1_in1k", "convnext_atto.d2_in1k")
VARIANTS = {
    "resnet34": {"layers": [1, 2, 1, 1], "channels": [8, 16, 24, 32]},
    "wide_resnet50_2": {"layers": [1, 1, 2, 1], "channels": [8, 16, 24, 32]},
    "resnext50_32x4d": {"layers": [2, 1, 1, 1], "channels": [16, 16, 32, 32], "cardinality": 4},
    "convnext_tiny": {"depths": [1, 1, 2, 1], "dims": [8, 16, 24, 32]},
}
SHAPES = ((224, 224, 3), (97, 131, 3), (33, 62, 3), (64, 64, 1))


def save_logits(model, path):
    results = {}
    for k, shape in enumerate(SHAPES):
        x = results[f"x{k}"] = np.random.default_rng(k).normal(size=(2, *shape)).astype(np.float32)
        results[f"y{k}"] = model.eval()(torch.tensor(x).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)).numpy()
    np.savez(path, **results)


folder = Path(sys.argv[1])
torch.manual_seed(0)
torch.set_grad_enabled(False)
for name in PUBLISHED:
    save_logits(timm.create_model(name, pretrained=True), folder / f"{name}.npz")
for name, arguments in VARIANTS.items():
    model = timm.create_model(name, num_classes=7, **arguments)
    for w in model.state_dict().values():
        if w.ndim == 1:  # starting zeros and ones would hide a missing term
            w.uniform_(0.5, 1.5)
    save_for_hf(model, str(folder / name), model_args=arguments, safe_serialization=True)
    save_logits(model, folder / f"{name}.npz")
