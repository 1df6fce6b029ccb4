"""Cuts the packaged `digits` from MNIST: the first 1,000 training and 200 test images of each digit.

python scripts/cut_digits.py digits.npz [--mnist FOLDER]
"""

import argparse
from pathlib import Path

import numpy as np

from cnn_raw.data import load_dataset

EACH = {"train": 1000, "test": 200}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new .npz file")
    parser.add_argument(
        "--mnist", default="mnist", help="a folder of the four IDX files; by default, downloaded"
    )
    arguments = parser.parse_args()
    mnist, arrays = load_dataset(arguments.mnist), {}
    for name, count in EACH.items():
        split = getattr(mnist, name)
        rows = np.sort(np.concatenate([np.flatnonzero(split.labels == digit)[:count] for digit in range(10)]))
        arrays |= {f"x_{name}": split.take(rows)[..., 0], f"y_{name}": split.labels[rows].astype(np.uint8)}
    with arguments.output.open("xb") as file:
        np.savez_compressed(file, **arrays)


if __name__ == "__main__":
    main()
