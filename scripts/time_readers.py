"""Times each reader on made-up data of a usual size and of ten times that, each load in a fresh process.

It needs about 5 GB of temporary disk. Times leave out Python's start; memory is the process's peak (Linux).

python scripts/time_readers.py [--reader NAME] [--scales 1 10]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PROJECT = Path(__file__).parents[1]
sys.path[:0] = [str(PROJECT), str(PROJECT / "tests" / "data")]

import data_samples as samples  # noqa: E402

from cnn_raw.data.readers.cache import SETTLE_SECONDS  # noqa: E402

USUAL = {"cifar_python": 60_000, "cifar_binary": 60_000, "idx": 70_000, "csv": 42_000, "npz": 60_000}
USUAL |= {"photos": 1_000, "small_pngs": 10_000}
LOAD = """
import re, sys, time
from cnn_raw.data import load_dataset
start, cpu = time.perf_counter(), time.process_time()
load_dataset(sys.argv[1]).fingerprint()
seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
print(seconds, cpu / seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""


def repeated(arrays: tuple[np.ndarray, np.ndarray], count: int) -> list[np.ndarray]:
    return [np.resize(array, (count, *array.shape[1:])) for array in arrays]


def write(reader: str, path: Path, count: int) -> Path:
    if reader.startswith("cifar"):
        binary = reader == "cifar_binary"
        return samples.write_cifar(path, *repeated(samples.pictures(), count), binary=binary, protocol=4)
    if reader == "idx":
        return samples.write_idx(path, *repeated(samples.digits(1000), count))
    if reader == "npz":
        images, labels = repeated(samples.pictures(), count)
        np.savez(path := path.with_suffix(".npz"), x_train=images, y_train=labels)
    elif reader == "csv":
        header, *rows = samples.table(*samples.digits(1000))
        (path := path.with_suffix(".csv")).write_text(
            samples.text([header]) + samples.text(rows) * (count // 1000)
        )
    else:
        size, suffix = ((375, 500), "jpg") if reader == "photos" else ((32, 32), "png")
        images, labels = samples.pictures(3, *size)
        grain = np.random.default_rng(0).integers(0, 16, images.shape, np.uint8)  # as costly as a real photo
        for file in list(samples.write_photos(path, images ^ grain, labels, [suffix]).glob("*/*")):
            for copy in range(1, count // 3):
                file.with_stem(f"copy{copy}").write_bytes(file.read_bytes())
    return path


def load(source: Path, home: str) -> list[float]:
    environment = os.environ | {"CNN_RAW_DATA": home}
    output = subprocess.check_output([sys.executable, "-c", LOAD, source], env=environment, cwd=PROJECT)
    return [*map(float, output.split())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reader", choices=USUAL, help="this one alone")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    print("| Reader | Images | First load, s | Cores busy | Peak MB | Cached, s |\n" + "| --- " * 6 + "|")
    for reader in [arguments.reader] if arguments.reader else USUAL:
        for count in (USUAL[reader] * scale for scale in arguments.scales):
            with tempfile.TemporaryDirectory() as home:
                source = write(reader, Path(home) / "data", count)
                time.sleep(SETTLE_SECONDS)
                (first, cores, peak), (cached, _, _) = load(source, home), load(source, home)
            print(
                f"| {reader} | {count:,} | {first:.2f} | {cores:.1f} | {peak:.0f} | {cached:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
