"""Some of test_loops.py, in a process that takes itself for another machine, which its argument names."""

import contextlib
import subprocess
import sys
import tempfile

import numpy as np
from llvmlite import binding

MACHINES = {  # the system, the processor, the features of this one that it lacks, and its lanes
    "avx2": (binding.get_process_triple(), "x86-64", ("avx512", "avx10"), 8),
    "sse": (binding.get_process_triple(), "x86-64", ("avx", "f", "va", "vp", "sm", "sha5"), 4),
    "windows": ("x86_64-pc-windows-msvc", "x86-64", ("avx512", "avx10"), 8),
    "apple": ("arm64-apple-darwin", "apple-m1", ("",), 4),
    "arm": ("aarch64-linux-gnu", "generic", ("",), 4),
}
# Maps a file of floats, and runs each part: MAIN FILE BYTES PARTS, and then where each array starts.
MAIN = """
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
void loops(float **arrays, float *workspace, long part);
int main(int count, char **words) {
    float *memory = mmap(0, atol(words[2]), PROT_READ | PROT_WRITE, MAP_SHARED, open(words[1], O_RDWR), 0);
    float *arrays[16];
    for (int k = 4; k < count; k++) arrays[k - 4] = memory + atol(words[k]);
    for (long part = 0; part < atol(words[3]); part++) loops(arrays, arrays[count - 5], part);
}
"""


class OnlyCompiled(Exception):
    pass


def in_qemu(routine, sizes, fill):
    instructions, workspace = compiler.traced(routine, "loops")
    machine_code = compiler.assembled(instructions)
    if machine != "arm":
        assert b"loops" in machine_code
        raise OnlyCompiled
    memory, starts = fill([*sizes, workspace // 4])
    with tempfile.TemporaryDirectory() as folder:
        np.frombuffer(machine_code, np.uint8).tofile(f"{folder}/loops.o")
        memory.tofile(f"{folder}/memory")
        link = ["aarch64-linux-gnu-gcc", "-static", "loops.o", "-x", "c", "-", "-o", "main"]
        subprocess.run(link, input=MAIN.encode(), cwd=folder, check=True)
        numbers = map(str, (memory.nbytes, np.prod(routine.parts), *starts))
        subprocess.run(["qemu-aarch64", "main", "memory", *numbers], cwd=folder, check=True)
        return np.fromfile(f"{folder}/memory", np.float32), starts


system, processor, missing, lanes = MACHINES[machine := sys.argv[1]]
features = binding.get_host_cpu_features()
for name in [name for name in features if name.startswith(missing)]:
    del features[name]
binding.get_host_cpu_features, binding.get_host_cpu_name = lambda: features, lambda: processor
binding.get_process_triple = lambda: system

import test_loops  # noqa: E402

from cnn_raw.kernels.loops import code, compiler, operation  # noqa: E402

assert lanes >= code.LANES
for kind in (operation.allocate, operation.work):
    assert b"TF_GetInput" in compiler.assembled(operation.instructions(kind, "operation"))
if machine in ("windows", "apple", "arm"):
    test_loops.execute = in_qemu
with contextlib.suppress(OnlyCompiled):
    test_loops.test_a_chain_of_functions_and_its_maximum()
for seed in range(4):
    with contextlib.suppress(OnlyCompiled):
        test_loops.test_random_shapes(seed)
