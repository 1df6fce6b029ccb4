import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data_samples import pictures, write_photos

from cnn_raw.data import dataset, load_dataset
from cnn_raw.data.readers import cache, formats, load

IMAGES, LABELS = pictures(6, 8, 8)


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path / "run[1]*", IMAGES, LABELS, ["bmp"])


@pytest.fixture
def decodings(monkeypatch):
    paths = []
    monkeypatch.setattr(load, "read_parts", lambda p, r: paths.append(p) or formats.read_parts(p, r))
    return paths


def test_a_source_is_decoded_once_for_each_size(root, decodings):
    shapes = [load_dataset(root, image_size=size).shape[0] for size in (None, 4, None, 4)]
    assert (shapes, len(decodings)) == ([8, 4, 8, 4], 2)


def edit_in_place(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock ticks
        path.write_bytes(path.read_bytes()[:-9] + bytes(9))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        edit_in_place,
        Path.unlink,
        lambda p: p.rename(p.parents[1] / "bird" / p.name),
        lambda p: os.link(p, f"{p}.bmp"),
    ],
    ids=["edited, with its size and date kept", "removed", "moved to another class", "added"],
)
def test_a_changed_file_is_noticed_and_data_in_use_stays_whole(root, home, change):
    before = load_dataset(root)
    images = before.train.images
    change(root / "car" / "1.bmp")
    assert load_dataset(root).fingerprint() != before.fingerprint()
    np.testing.assert_array_equal(before.train.images, images)
    assert len(list((home / "decoded").iterdir())) == 1


def test_a_file_too_young_for_its_date_to_tell_is_read_again(root, decodings, monkeypatch):
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 3600)
    load_dataset(root), load_dataset(root)
    assert len(decodings) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:500],
        lambda b: b[:-1],
        lambda b: b[100:],
        lambda b: b[:-900] + bytes(99) + b[-801:],
        lambda b: bytes([b[0] ^ 1]) + b[1:],
        lambda b: b[: IMAGES.size - 1] + bytes([b[IMAGES.size - 1] ^ 1]) + b[IMAGES.size :],
    ],
)
def test_a_damaged_entry_is_made_again(root, home, damage):
    images = load_dataset(root).train.images
    (entry,) = (home / "decoded").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    np.testing.assert_array_equal(load_dataset(root).train.images, images)


def test_a_data_folder_that_cannot_be_written_is_no_obstacle(root, home):
    (home / "decoded").touch()
    assert load_dataset(root).train.images.shape == (6, 8, 8, 3)


def test_entries_of_vanished_sources_and_killed_processes_are_dropped(root, home):
    load_dataset(root)
    (left := home / "decoded" / "old.part").mkdir()
    os.utime(left, (0, 0))
    load_dataset(root.rename(root.with_name("moved")))
    assert len(list((home / "decoded").iterdir())) == 1


def test_a_file_too_large_to_map_gives_the_same_images(root, monkeypatch):
    mapped = load_dataset(root).train
    monkeypatch.setattr(dataset, "MAX_MAPPED_BYTES", 0)
    for rows in ([4, 0, 4], slice(1, 3), [], 2):
        np.testing.assert_array_equal(load_dataset(root).train.take(rows), mapped.take(rows))


MEASURE = """
import re, sys
from cnn_raw.data import load_dataset, dataset
assert "tensorflow" not in sys.modules
dataset.MAX_MAPPED_BYTES = 0
for path in sys.argv[1:]:
    sum(block.max() for block in load_dataset(path).train.blocks())
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_data(tmp_path):
    paths = [tmp_path / "8MB.npz", tmp_path / "80MB.npz"]
    for path, count in zip(paths, (500, 5000), strict=True):
        np.savez(path, x_train=np.full((count, 128, 128), 9, np.uint8), y_train=np.arange(count) % 2)
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *paths], cwd=Path(__file__).parents[2])
    small, large = map(int, output.split())
    assert large - small < 16_000  # kB
