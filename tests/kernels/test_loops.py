"""The compiled loops alone, on arrays that are fenced in with NaNs, against a convolution in float64."""

import ctypes
import functools
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from cnn_raw.kernels.loops import compiler, transforms, windows, winograd
from cnn_raw.kernels.loops.elementwise import Apply, Loop, Read, Write, elementwise
from cnn_raw.kernels.loops.windows import Sliding
from cnn_raw.kernels.loops.winograd import Tiling
from cnn_raw.kernels.rules.convolution import DEPTHWISE, WINDOWS, WINOGRAD

TOLERANCE = 3e-4  # of the largest value
FENCE = 4096


def call(loops, method, inputs, shapes, parts):
    """A stray read, or one of workspace that was never written, gives a NaN. A stray write breaks a fence."""
    routine = compiler.Routine(loops, method, (*(a.shape for a in inputs), *shapes), parts)
    code = compiler.compiled(routine).result()
    sizes = *map(np.prod, routine.shapes), code.workspace // 4
    memory = [np.full(size + 2 * FENCE, np.nan, np.float32) for size in sizes]
    *arrays, workspace = (block[FENCE:-FENCE] for block in memory)
    for array, given in zip(arrays, inputs, strict=False):
        array[:] = given.ravel()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(code.address)
    addresses = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    for part in reversed(range(np.prod(parts))):
        workspace[:] = np.nan
        function(addresses, workspace.ctypes.data, part)
    assert all(np.isnan(block[:FENCE]).all() and np.isnan(block[-FENCE:]).all() for block in memory)
    return [array.reshape(shape) for array, shape in zip(arrays[len(inputs) :], shapes, strict=True)]


def check(method, x, w, sides, depthwise=False, parts=(1, 1)):
    (down, across), (rows, columns), (top, left) = getattr(method, "strides", (1, 1)), sides, method.before
    framed = np.pad(x, [(0, 0), (top, 10), (left, 10), (0, 0)])
    full = w * np.eye(w.shape[3]) if depthwise else w
    dy = np.random.default_rng(0).normal(size=(len(x), *sides, w.shape[3]))
    y, dx, dw = 0, np.zeros_like(framed), np.zeros_like(full)
    for u, v in np.ndindex(w.shape[:2]):
        seen = np.s_[:, u : u + rows * down : down, v : v + columns * across : across]
        y = y + framed[seen] @ full[u, v]
        dx[seen] += dy @ full[u, v].T
        dw[u, v] = np.tensordot(framed[seen], dy, [(0, 1, 2)] * 2)
    dx, dw = dx[:, top:-10, left:-10], dw.sum(2, keepdims=True, where=full != 0) if depthwise else dw
    tiled, by_filters = isinstance(method, Tiling), (1, parts[1])
    forward, for_input, for_filter = WINOGRAD if tiled else DEPTHWISE if depthwise else WINDOWS
    cases = [
        (forward, (x, w), [y], parts),
        (for_input, (dy, w), [dx], by_filters if tiled else parts),
        (for_filter, (x, dy), [dw], by_filters),
        *[(winograd.winograd_gradients, (dy, w, x), [dx, dw], by_filters)] * tiled,
    ]
    for loops, inputs, results, cut in cases:
        outputs = call(loops, method, inputs, [result.shape for result in results], cut)
        for got, expected in zip(outputs, results, strict=True):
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
    depthwise = seed % 6 == 2
    w = rng.normal(size=(*taps, 1, channels)) if depthwise else w
    parts = tuple(rng.choice([1, 1, 2, 3, 7], 2).tolist())
    check(method, x, w, ((size + 2 * before - taps) // strides + 1).tolist(), depthwise, parts)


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


@pytest.mark.parametrize(
    "processor",
    [
        ("arm64-apple-darwin", "apple-m1", ""),
        ("aarch64-linux-gnu", "generic", "+neon"),
        ("x86_64-pc-windows-msvc", "haswell", ""),
    ],
)
def test_the_loops_compile_for_other_machines(processor):
    shapes = (2, 9, 9, 5), (3, 3, 5, 7), (2, 9, 9, 7)
    steps = [Apply(name, (k,)) for k, name in enumerate(("Erf", "Log", "Round", "Sigmoid", "Sqrt"))]
    loop = Loop(
        (9, 7), (Read("float32", (7, 1)), *steps), (Write(5, "float32", (1, 0), 0, "Maximum", "-inf"),)
    )
    for routine in (
        (winograd.winograd, Tiling((4, 4), (1, 1), 8), shapes),
        (windows.windows, Sliding((1, 1), (1, 1)), shapes),
        (elementwise, loop, ((63,), (9,))),
    ):
        instructions, _ = compiler.traced(compiler.Routine(*routine), "example")
        assert b"example" in compiler.assembled(instructions, processor)


def test_machine_code_on_disk_is_used_unless_damaged_or_open_to_others(tmp_path, monkeypatch):
    def traces():
        """How many functions a new process would trace for one convolution."""
        for remembered in (compiler.compiled, compiler.folder):
            remembered.cache_clear()
        traced.clear()
        check(Sliding((1, 1), (0, 0)), np.ones((1, 3, 3, 2)), np.ones((2, 2, 2, 2)), (2, 2))
        return len(traced)

    traced, trace, folder = [], compiler.traced, tmp_path / "kernels"
    monkeypatch.setattr(compiler, "traced", lambda *routine: traced.append(routine) or trace(*routine))
    monkeypatch.setattr(compiler, "folder", functools.cache(compiler.folder.__wrapped__))
    monkeypatch.setenv("CNN_RAW_KERNELS", str(folder))
    assert [traces(), traces()] == [3, 0]
    first, second, _ = folder.iterdir()
    first.write_bytes(first.read_bytes()[:-1] + b"!")
    assert [traces(), traces()] == [1, 0]
    first.write_bytes(second.read_bytes())
    assert traces() == 1
    monkeypatch.setattr(compiler, "VERSION", "edited")
    assert traces() == 3
    if os.name == "posix":
        assert folder.stat().st_mode & 0o077 == 0
        folder.chmod(0o777)
        assert traces() == 3
    monkeypatch.setenv("CNN_RAW_KERNELS", str(first / "inside a file"))
    assert [traces(), traces()] == [3, 3]


OLDER_PROCESSOR = """
import runpy
from llvmlite import binding
features = binding.get_host_cpu_features()
features.update({{name: False for name in features if name.startswith({missing})}})
binding.get_host_cpu_features, binding.get_host_cpu_name = lambda: features, lambda: "x86-64"
test = runpy.run_path({file!r})["test_random_shapes"]
from cnn_raw.kernels.loops.code import LANES
assert LANES <= {lanes}
for seed in range(6):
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
