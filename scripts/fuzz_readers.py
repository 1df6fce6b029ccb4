"""Sends seeded mutations of the tests' small data sets through each reader, under caps on memory and time.

Each must give data or a one-line UserError. Anything else is printed with its seed, and the exit status is 1.

python scripts/fuzz_readers.py [--mutations 10000] [--first SEED] [--reader NAME]
"""

import argparse
import gzip
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import warnings
import zipfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in (".", "tests/data")]

import data_samples as samples  # noqa: E402

from cnn_raw.data.readers.formats import read_parts  # noqa: E402
from cnn_raw.data.readers.reading import Reading  # noqa: E402
from cnn_raw.errors import UserError  # noqa: E402

MEMORY_BYTES = 2 * 2**30
CPU_SECONDS = 10
TOKENS = (b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"9" * 30, b"-1", b"nan", b"1e999", b"0.5")
TOKENS += (b",", b";", b'"', b"\n", b"\r", b" ", b"#", b"../", "猫".encode())


def fixtures(root: Path) -> dict[str, list[Path]]:
    """For each reader, the sources whose files are mutated."""
    colour, labels = samples.pictures(6)
    small, grey = colour[:, ::8, ::8], colour[:, ::8, ::8, :1]
    rows = samples.table(grey, labels)
    tables = {
        "named.csv": samples.text(rows),
        "bare.csv": samples.text(samples.table(small, labels)[1:], ";"),
        "packed.csv.gz": gzip.compress(samples.text(rows).encode(), mtime=0),
        "faces.csv": samples.faces_table(grey, labels, ["Training", "PublicTest"] * 3),
    }
    samples.write_files(root / "csv", tables)
    listings = {
        "t.csv": "file,label,split\n" + "".join(f"i/{k}.png,{k % 2},train\n" for k in range(6)),
        "train.txt": "".join(f"{k} {'ab'[k % 2]}\n" for k in range(6)),
        "t.jsonl": "".join(f'{{"file_name": "{k}.png", "label": {k % 2}}}\n' for k in range(6)),
    }
    for name, content in listings.items():
        samples.write_files(
            root / f"by_{name}_", {f"i/{k}.png": x for k, x in enumerate(small)} | {name: content}
        )
    (root / "npy").mkdir()
    np.save(root / "npy" / "x.npy", grey.astype("u2") * 9)
    np.save(root / "npy" / "y.npy", labels)
    np.savez(root / "plain.npz", x_train=grey, y_train=labels, x_test=grey / 255, y_test=labels.astype(str))
    np.savez_compressed(root / "packed.npz", x_train=small.reshape(6, -1), y_train=np.eye(3)[labels])
    idx = [samples.write_idx(root / f"idx{suffix}_", grey, labels, suffix) for suffix in ("", ".gz")]
    kinds = ("png", "jpg", "gif", "bmp", "webp", "tif")
    deep = [grey[:2].astype(dtype) * 9 for dtype in ("u2", "f4")]
    found = {
        "cifar_python": [
            samples.write_cifar(root / f"py{p}", colour[:2], labels[:2], hundred=True, protocol=p)
            for p in (2, 5)
        ],
        "cifar_binary": [samples.write_cifar(root / "bin", colour, labels, binary=True)],
        "idx": idx,
        "csv": [root / "csv" / name for name in tables],
        "label_table": [root / f"by_{name}_" for name in listings] + [root / "by_t.csv_" / "t.csv"],
        "npz": [root / "plain.npz", root / "packed.npz", root / "npy"],
        "mat": [samples.write_svhn(root / f"{z}.mat", small, labels, z) for z in (False, True)],
        "deep_photos": [
            samples.write_photos(root / f"deep{k}", deep[k], labels[:2], [kind])
            for k, kind in enumerate(("png", "tif"))
        ],
        "photos": [samples.write_photos(root / kind, small[:2], labels[:2], [kind]) for kind in kinds],
        "archive": [
            Path(shutil.make_archive(str(root / "a"), kind, idx[0])) for kind in ("zip", "tar", "gztar")
        ],
    }
    if find_spec("pyarrow"):
        found["parquet"] = [samples.write_parquet(root / "a.parquet", small, label=labels)]
    if find_spec("pillow_heif"):
        found["heic"] = [samples.write_heic(root / "heic", colour[:2])]
    if find_spec("tifffile"):
        found["bands"] = [samples.write_bands(root / "bands", np.tile(deep[0], 5))]
    return found


def mutated(content: bytes, rng: random.Random) -> bytes:
    """One to three edits. Half of them fall near an end, where formats keep their structure."""
    for _ in range(rng.randint(1, 3)):
        near = rng.randrange(min(len(content), 200) + 1)
        at = rng.choice([near, len(content) - near, *(rng.randint(0, len(content)) for _ in range(2))])
        token, span = rng.choice(TOKENS), rng.randint(1, 40)
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in content[at : at + 1])
        insert, skip = rng.choice(
            [(flipped, 1), (rng.randbytes(1), 1), (token, len(token)), (token, 0), (b"", span)] * 2
            + [(content[at : at + span], 0), (b"", len(content))]
        )
        content = content[:at] + insert + content[at + skip :]
    return content


def mutate(file: Path, rng: random.Random) -> None:
    if file.suffix != ".npz" or rng.random() < 0.3:
        file.write_bytes(mutated(file.read_bytes(), rng))
        return
    with zipfile.ZipFile(file) as archive:  # inside the zip, or its checksum would stop nearly every edit
        members = {name: archive.read(name) for name in archive.namelist()}
    chosen = rng.choice(list(members))
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, mutated(content, rng) if name == chosen else content)


def outcome(source: Path, labelled: bool) -> str:
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # unhandled, so it ends a hang inside C code too
    try:
        for part in read_parts(source, Reading(labelled=labelled)):
            assert part.images.dtype == np.uint8 and part.images.ndim == 4
            assert len(part.labels) == len(part.images) or not labelled
    except UserError as error:
        return "refused" if "\n" not in str(error) else f"a message of several lines: {error!r}"
    except Exception as error:
        return repr(error)[:200]
    return "read"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutations", type=int, default=10_000, help="for each reader")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--reader", help="this one alone")
    arguments, failures = parser.parse_args(), 0
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as root:
        os.environ["CNN_RAW_DATA"] = root
        readers = fixtures(Path(root))
        for reader in [arguments.reader] if arguments.reader else readers:
            counts = Counter[str]()
            count = arguments.mutations // (10 if reader == "mat" else 1)  # each starts a process
            for seed in range(arguments.first, arguments.first + count):
                rng = random.Random(seed)
                source = rng.choice(readers[reader])
                files = [source, *(source.glob if reader == "label_table" else source.rglob)("*")]
                file = rng.choice(sorted(path for path in files if path.is_file()))
                original = file.read_bytes()
                mutate(file, rng)
                result = outcome(source, labelled=seed % 4 > 0)
                file.write_bytes(original)
                counts[result] += 1
                if result not in ("read", "refused") and counts[result] == 1:
                    print(f"{reader}, seed {seed}, {file.name}: {result}")
            failures += (failed := counts.total() - counts["read"] - counts["refused"])
            print(
                f"{reader}: {counts['read']} read, {counts['refused']} refused, {failed} failed", flush=True
            )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
