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
USUAL |= {"photos": 1_000, "small_pngs": 10_000, "label_table": 10_000, "deep_pngs": 10_000}
USUAL |= {"packed_csv": 36_000, "npy": 60_000, "mat": 26_000, "parquet": 10_000, "heic": 100, "bands": 2_700}
LOAD = """
import os, re, sys, time
from cnn_raw.data import load_dataset
start, cpu = time.perf_counter(), sum(os.times()[:4])
load_dataset(sys.argv[1]).fingerprint()
seconds, cpu = time.perf_counter() - start, sum(os.times()[:4]) - cpu
print(seconds, cpu, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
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
    elif reader == "npy":
        path.mkdir()
        for name, array in zip("xy", repeated(samples.pictures(), count), strict=True):
            np.save(path / name, array)
    elif reader == "mat":
        return samples.write_svhn(path.with_suffix(".mat"), *repeated(samples.pictures(), count))
    elif reader == "parquet":
        images, labels = samples.pictures(10)
        encoded = [*map(samples.encoded, images)] * (count // 10)
        return samples.write_parquet(path.with_suffix(".parquet"), encoded, label=np.resize(labels, count))
    elif reader == "packed_csv":
        header, rows = samples.faces_table(*samples.digits(1000), ["Training"] * 1000).split("\n", 1)
        (path := path.with_suffix(".csv")).write_text(header + "\n" + rows * (count // 1000))
    elif reader == "csv":
        header, *rows = samples.table(*samples.digits(1000))
        (path := path.with_suffix(".csv")).write_text(
            samples.text([header]) + samples.text(rows) * (count // 1000)
        )
    else:
        write_photos(reader, path, count)
    return path


def write_photos(reader: str, path: Path, count: int) -> None:
    size = {"photos": (375, 500), "heic": (375, 500), "bands": (64, 64)}.get(reader, (32, 32))
    images, labels = samples.pictures(2, *size)
    images ^= np.random.default_rng(0).integers(0, 16, images.shape, np.uint8)  # as costly as a real photo
    deep = images[..., :1].astype(np.uint16) * 16
    if reader == "heic":
        samples.write_heic(path, images)
    elif reader == "bands":
        samples.write_bands(path, np.tile(deep, 13))
    else:
        suffix = "jpg" if reader == "photos" else "png"
        samples.write_photos(
            path,
            deep if reader == "deep_pngs" else images,
            labels,
            [suffix],
            ("part_0", "part_1") if reader == "label_table" else "ab",
        )
    for file in list(path.glob("*/*")):
        for copy in range(1, count // 2):
            file.with_stem(f"{file.stem}_{copy}").write_bytes(file.read_bytes())
    if reader == "label_table":
        rows = "".join(f"{file.stem},{k % 7}\n" for k, file in enumerate(path.glob("*/*")))
        (path / "labels.csv").write_text("image_id,label\n" + rows)


def load(source: Path, home: str) -> list[float]:
    environment = os.environ | {"CNN_RAW_DATA": home}
    output = subprocess.check_output([sys.executable, "-c", LOAD, source], env=environment, cwd=PROJECT)
    return [*map(float, output.split())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reader", choices=USUAL, help="this one alone")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    print("| Reader | Images | First load, s | CPU, s | Peak MB | Cached, s |\n" + "| --- " * 6 + "|")
    for reader in [arguments.reader] if arguments.reader else USUAL:
        for count in (USUAL[reader] * scale for scale in arguments.scales):
            with tempfile.TemporaryDirectory() as home:
                source = write(reader, Path(home) / "data", count)
                time.sleep(SETTLE_SECONDS)
                (first, cpu, peak), (cached, _, _) = load(source, home), load(source, home)
            print(
                f"| {reader} | {count:,} | {first:.2f} | {cpu:.1f} | {peak:.0f} | {cached:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
