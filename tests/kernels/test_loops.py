"""The compiled loops alone, on arrays that are fenced in with NaNs, against a convolution in float64."""

import ctypes
import platform
import subprocess
import sys

import numpy as np
import pytest

from cnn_raw.kernels.convolution import LOOPS
from cnn_raw.kernels.loops import operation, transforms
from cnn_raw.kernels.loops.windows import Sliding
from cnn_raw.kernels.loops.winograd import Tiling

TOLERANCE = 3e-4  # of the largest value
FENCE = 4096


def call(loops, method, a, b, shape):
    """A stray read, or one of workspace that was never written, gives a NaN. A stray write breaks a fence."""
    code = operation.traced(loops, method, a.shape, b.shape, shape)
    engine = operation.compiled(str(code.function.module))
    sizes = a.size, b.size, np.prod(shape), code.workspace
    memory = [np.full(size + 2 * FENCE, np.nan, np.float32) for size in sizes]
    inside = [block[FENCE:-FENCE] for block in memory]
    inside[0][:], inside[1][:] = a.ravel(), b.ravel()
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(engine.get_function_address("loops"))
    function(*(array.ctypes.data for array in inside))
    assert all(np.isnan(block[:FENCE]).all() and np.isnan(block[-FENCE:]).all() for block in memory)
    return inside[2].reshape(shape)


def check(method, x, w, sides):
    (down, across), (rows, columns) = getattr(method, "strides", (1, 1)), sides
    framed = np.pad(x, [(0, 0), *((zeros, 10) for zeros in method.before), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(framed, w.shape[:2], (1, 2))
    windows = windows[:, ::down, ::across][:, :rows, :columns]
    y = np.einsum("nijcuv,uvck->nijk", windows, w, optimize=True)
    dy = np.random.default_rng(0).normal(size=y.shape)
    dw = np.einsum("nijcuv,nijk->uvck", windows, dy, optimize=True)
    for loops, other, expected in zip(LOOPS[type(method)], (w, dy), (y, dw), strict=True):
        got = call(loops, method, x, other, expected.shape)
        np.testing.assert_allclose(got, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)
    tiled = seed % 2
    taps = rng.integers(1 + tiled, 6, 2)
    size, before = taps + rng.integers(0, 20, 2), rng.integers(0, taps)
    strides = np.ones(2, int) if tiled else rng.integers(1, 4, 2)
    channels, filters = rng.choice([1, 3, 7, 16, 17, 32, 50, 80, 112, 128], 2)
    tile = tuple(rng.integers(2, transforms.MOST_POINTS - taps + 2).tolist())
    method = Sliding(tuple(strides.tolist()), tuple(before.tolist()))
    method = Tiling(tile, method.before, int(rng.integers(1, 40))) if tiled else method
    x, w = rng.normal(size=(rng.integers(1, 4), *size, channels)), rng.normal(size=(*taps, channels, filters))
    check(method, x, w, (size + 2 * before - taps) // strides + 1)


@pytest.mark.parametrize("taps", range(2, transforms.MOST_POINTS))
def test_the_largest_tile_of_each_filter_on_positive_inputs(taps):
    rng, tile = np.random.default_rng(taps), transforms.MOST_POINTS - taps + 1
    x, w = np.abs(rng.normal(size=(4, 20, 20, 64))), rng.normal(size=(taps, taps, 64, 16))
    check(Tiling((tile, tile), (0, 0), 32), x, w, [21 - taps] * 2)


@pytest.mark.parametrize("taps", range(2, transforms.MOST_POINTS))
def test_the_transforms_are_exact_in_float64(taps):
    rng = np.random.default_rng(taps)
    for outputs in range(2, transforms.MOST_POINTS - taps + 2):
        (b, g, a), x, w = (
            transforms.transforms(outputs, taps),
            rng.random(outputs + taps - 1),
            rng.random(taps),
        )
        products = np.multiply(transforms.forth(b, x), transforms.forth(g, w))
        np.testing.assert_allclose(transforms.back(a, products), np.correlate(x, w), atol=1e-10)


OLDER_PROCESSOR = """
import runpy
from llvmlite import binding
features = binding.get_host_cpu_features()
features.update({{name: False for name in features if name.startswith({missing})}})
binding.get_host_cpu_features, binding.get_host_cpu_name = lambda: features, lambda: "x86-64"
test = runpy.run_path({file!r})["test_random_shapes"]
from cnn_raw.kernels.loops.code import LANES
assert LANES <= {lanes}
for seed in range(10):
    test(seed)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it hides features of an x86 processor")
@pytest.mark.parametrize(
    ("missing", "lanes"), [(("avx512", "avx10"), 8), (("avx", "f", "va", "vp", "sm", "sha5"), 4)]
)
def test_on_narrower_registers(missing, lanes):
    script = OLDER_PROCESSOR.format(missing=missing, lanes=lanes, file=__file__)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
