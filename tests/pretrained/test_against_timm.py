"""Parity with timm: an optional extra, which downloads 160 MB of weights.

It runs when TIMM_PYTHON names a Python that has timm, which may be this one. PyTorch gets its own process.
"""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from cnn_raw import pretrained

pytestmark = pytest.mark.skipif("TIMM_PYTHON" not in os.environ, reason="TIMM_PYTHON is not set")
PUBLISHED = ["resnet18.a1_in1k", "resnet50.a1_in1k", "convnext_atto.d2_in1k"]
VARIANTS = ["resnet34", "wide_resnet50_2", "resnext50_32x4d", "convnext_tiny"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timm")
    subprocess.run(
        [os.environ["TIMM_PYTHON"], Path(__file__).with_name("timm_logits.py"), folder], check=True
    )
    return folder


@pytest.mark.parametrize("name", PUBLISHED + VARIANTS)
def test_logits_equal_timms_at_any_size_and_in_grey(folder, name):
    theirs = np.load(folder / f"{name}.npz")
    for k in range(len(theirs) // 2):
        x, expected = tf.constant(theirs[f"x{k}"]), theirs[f"y{k}"]
        net = pretrained.load(f"timm/{name}" if name in PUBLISHED else folder / name)
        net.build(x, np.random.default_rng(0))
        error = np.abs(net(x, training=False) - expected).max() / np.abs(expected).max()
        print(name, x.shape, f"{error:.1e}")
        assert error < 1e-4
