"""What a GPU would run, as far as a CPU and TensorFlow's list of GPU kernels can show it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from cnn_raw import data, preset
from cnn_raw.engine import devices
from cnn_raw.engine.build import fit_to_data
from cnn_raw.engine.devices import Machine
from cnn_raw.engine.loop import Trainer
from cnn_raw.recipes.references import FIXED_PRESETS

LARGE = 2**10  # elements
NO_KERNEL_NEEDED = {"Placeholder", "Const", "NoOp"}
with_cuda = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")


def gpu_kernel(op):
    def allows(constraint):
        value, allowed = op.node_def.attr[constraint.name], constraint.allowed_values.list.type
        return all(dtype in allowed for dtype in value.list.type or [value.type])

    kernels = get_registered_kernels_for_op(op.type).kernel
    for device in ("GPU", "DEFAULT"):
        for kernel in kernels:
            if kernel.device_type == device and not kernel.label and all(map(allows, kernel.constraint)):
                return kernel
    return None


def host_tensors(op, kernel):
    for arguments, tensors in ((op.op_def.input_arg, op.inputs), (op.op_def.output_arg, op.outputs)):
        counts = [op.get_attr(a.number_attr) if a.number_attr else 1 for a in arguments]
        names = np.repeat([a.name for a in arguments], counts)
        yield from (t for name, t in zip(names, tensors, strict=False) if name in kernel.host_memory_arg)


def left_to_the_host(function, *tensors):
    """The operations that have no GPU kernel, or whose kernel keeps a large tensor in host memory."""
    faults = set()
    for op in tf.function(function, autograph=False).get_concrete_function(*tensors).graph.get_operations():
        if op.type not in NO_KERNEL_NEEDED:
            on_host = host_tensors(op, kernel) if (kernel := gpu_kernel(op)) else [None]
            if any(t is None or (t.shape.num_elements() or 0) >= LARGE for t in on_host):
                faults.add(op.type)
    return faults


@with_cuda
def test_the_list_shows_what_a_gpu_lacks():
    pixels = tf.zeros((2, LARGE), tf.uint8)
    assert left_to_the_host(lambda x: tf.cast(tf.gather(x, [0]), tf.int32) > 0, pixels) == {
        "GatherV2",
        "Greater",
    }


@with_cuda
@pytest.mark.parametrize("name", FIXED_PRESETS)
def test_a_plain_step_and_its_feed_stay_on_a_gpu(name):
    images = data.Split(np.zeros((4, 24, 24, 3), np.uint8), np.arange(4) % 2)
    dataset = data.Dataset("", images, images, class_names=("a", "b"), mirror_safe=True)
    recipe = fit_to_data(preset(name), dataset)
    trainer = Trainer(recipe, dataset, data.MinMax(0, 255), Machine("/CPU:1"))
    feed = trainer.feed

    def whole(*rows):
        return trainer.learn(*feed.prepare(feed.sizes[0], *rows))

    assert not left_to_the_host(whole, *feed.rows(0, np.arange(4)))


def test_a_command_hides_the_gpus_that_it_does_not_use(monkeypatch):
    visible = ["first", "second", "third"]
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: list(visible))
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda gpu: None)
    monkeypatch.setattr(
        tf.config, "set_visible_devices", lambda gpus, kind: visible.__setitem__(slice(9), gpus)
    )
    assert devices.claim_device.__wrapped__("gpu:1", 1) == ("GPU", 0) and visible == ["second"]
    assert devices.claim_device.__wrapped__("cpu", 1) == ("CPU", 0) and visible == []


UNDER_XLA = """
import pathlib, signal
from cnn_raw.engine.devices import choose_machine
import numpy as np, pytest, tensorflow as tf

machine = choose_machine("cpu", "xla")
import tiny
from cnn_raw import nn

def slope_of_mish(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        n = tf.exp(x) * tf.exp(x) + 2 * tf.exp(x)
        y = x * (n / (n + 2))
    return tape.gradient(y, x)

np.testing.assert_allclose(machine.compile(slope_of_mish, accelerate=True)(tf.fill([16], 25.0)), 1, atol=1e-4)

recipe = tiny.RECIPE.replace(optimizer="sgd", epochs=2, batch_size=18)
recipe = recipe.replace(shift=0.2, flip="random", layer_stats=True)
whole, plain = (tiny.train(recipe, kernels, kernels=kernels) for kernels in ("xla", "plain"))
assert whole.info["kernels"] == "xla"
assert tiny.rows(whole.path) == [pytest.approx(row, rel=1e-4) for row in tiny.rows(plain.path)]
tiny.stop_at(4, signal.SIGINT, recipe, "cut", pytest.MonkeyPatch(), kernels="xla")
assert tiny.outcome(tiny.train(recipe, "cut", resume=True, kernels=None)) == tiny.outcome(whole)

half = tiny.train(recipe.replace(precision="mixed_float16", epochs=1), "half", kernels="xla")
assert half.history[0]["train_loss"] == pytest.approx(whole.history[0]["train_loss"], rel=0.02)

def in_numpy(x, targets, seed):
    return tf.ensure_shape(tf.numpy_function(np.copy, [x], x.dtype), x.shape), targets

refused = tiny.train(recipe.replace(augment=in_numpy, epochs=1), "refused", kernels="xla")
assert refused.history[0]["train_loss"] == pytest.approx(plain.history[0]["train_loss"], rel=1e-5)
"""


def test_the_whole_step_under_xla_is_the_plain_step(tmp_path):
    """In a process of its own, since XLA reads its flags once."""
    paths = os.pathsep.join(str(path) for path in Path(__file__).parents[:3:2])
    done = subprocess.run(
        [sys.executable, "-c", UNDER_XLA], capture_output=True, text=True, cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("XLA cannot compile") == done.stderr.count("the operation PyFunc") == 1
