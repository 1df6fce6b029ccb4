"""The compiled loops alone, on arrays that are fenced in with NaNs, against a convolution in float64."""

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from cnn_raw.kernels.loops import compiler, transforms, winograd
from cnn_raw.kernels.loops.elementwise import Apply, Loop, Read, Write, elementwise
from cnn_raw.kernels.loops.windows import Sliding
from cnn_raw.kernels.loops.winograd import Tiling
from cnn_raw.kernels.rules.convolution import DEPTHWISE, WINDOWS, WINOGRAD

TOLERANCE = 3e-4  # of the largest value
FENCE = 4096


def execute(routine, sizes, fill):
    """Runs each part in turn, on the memory that fill(sizes) gives with the workspace's size added."""
    code = compiler.compiled(routine).result()
    memory, starts = fill([*sizes, code.workspace // 4])
    *arrays, workspace = (memory[start:].ctypes.data for start in starts)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(code.address)
    for part in reversed(range(np.prod(routine.parts))):
        memory[starts[-1] : -FENCE] = np.nan
        function((ctypes.c_void_p * len(arrays))(*arrays), workspace, part)
    return memory, starts


def call(loops, method, inputs, shapes, parts=(1, 1)):
    """A stray read, or one of workspace that was never written, gives a NaN. A stray write breaks a fence."""

    def fill(sizes):
        *starts, end = np.cumsum([FENCE, *np.add(sizes, FENCE)]).tolist()
        memory = np.full(end, np.nan, np.float32)
        for start, given in zip(starts, inputs, strict=False):
            memory[start : start + given.size] = given.ravel()
        return memory, starts

    routine = compiler.Routine(loops, method, (*(a.shape for a in inputs), *shapes), parts)
    memory, starts = execute(routine, list(map(np.prod, routine.shapes)), fill)
    assert all(np.isnan(memory[start - FENCE : start]).all() for start in (*starts, len(memory)))
    return [
        memory[at : at + np.prod(s)].reshape(s) for at, s in zip(starts[len(inputs) :], shapes, strict=False)
    ]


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


def test_a_chain_of_functions_and_its_maximum():
    steps = [Apply(name, (k,)) for k, name in enumerate(("Erf", "Exp", "Log1p", "Sigmoid", "Sqrt", "Tanh"))]
    writes = Write(6, "float32", (7, 1)), Write(6, "float32", (1, 0), 0, "Maximum", "-inf")
    x = np.random.default_rng(0).normal(size=(9, 7))
    y, largest = call(
        elementwise, Loop(x.shape, (Read("float32", (7, 1)), *steps), writes), [x], [(63,), (9,)], (2, 1)
    )
    expected = np.tanh(np.sqrt(special.expit(np.log1p(np.exp(special.erf(x))))))
    np.testing.assert_allclose(y, expected.ravel(), rtol=1e-6)
    np.testing.assert_array_equal(largest, y.reshape(9, 7).max(1))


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


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it hides features of an x86 processor")
@pytest.mark.parametrize("machine", ["avx2", "sse", "apple", "windows", "arm"])
def test_on_another_processor(machine):
    """Those of Apple and Windows are only compiled. ARM's run under qemu."""
    if machine == "arm" and not all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-gcc"))):
        pytest.skip("it needs Debian's qemu-user and gcc-aarch64-linux-gnu")
    script = Path(__file__).with_name("another_processor.py")
    done = subprocess.run([sys.executable, script, machine], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
