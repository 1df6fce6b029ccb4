import io
import os
import pickle
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from data_samples import NAMES, digits, names_of, pictures, write_cifar, write_idx

from cnn_raw.data import load_dataset
from cnn_raw.data.readers import archives
from cnn_raw.errors import UserError

IMAGES, LABELS = pictures()


@pytest.mark.parametrize("hundred", [False, True])
@pytest.mark.parametrize("form", [{"binary": True}, {"protocol": 2}, {"protocol": 4}, {"protocol": 5}])
def test_every_cifar_layout(tmp_path, hundred, form):
    dataset = load_dataset(write_cifar(tmp_path / "cifar", IMAGES, LABELS, hundred=hundred, **form))
    assert (dataset.class_names, len(dataset.test)) == (NAMES, 6 if hundred else 2)
    np.testing.assert_array_equal(np.concatenate([dataset.train.images, dataset.test.images]), IMAGES)
    np.testing.assert_array_equal(np.concatenate([dataset.train.labels, dataset.test.labels]), LABELS)


def test_a_python_2_pickle_as_in_the_official_files(tmp_path):
    folder = write_cifar(tmp_path / "cifar", IMAGES, LABELS)
    pixels = IMAGES[0].transpose(2, 0, 1).tobytes()
    (folder / "test_batch").write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNK\x00K\x00K\x00tb"
        b"\x89T\x00\x0c\x00\x00" + pixels + b"tbU\x06labels]K\x02au."
    )
    dataset = load_dataset(folder)
    np.testing.assert_array_equal(dataset.test.images, IMAGES[:1])
    assert names_of(dataset, "test") == ["bird"]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_equals_its_folder(tmp_path, kind):
    folder = write_cifar(tmp_path / "outer" / "cifar", IMAGES, LABELS)
    archive = shutil.make_archive(str(tmp_path / "cifar"), kind, tmp_path / "outer")
    assert load_dataset(archive).fingerprint() == load_dataset(folder).fingerprint()
    os.truncate(archive, 9000)
    with pytest.raises(UserError, match=r"cifar\..* is damaged"):
        load_dataset(archive)


@pytest.mark.parametrize("file", ["data_batch_3", "batches.meta"])
def test_a_pickle_that_names_a_function_runs_nothing(tmp_path, file):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write_cifar(tmp_path / "cifar", IMAGES, LABELS)
    (folder / file).write_bytes(pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(UserError, match="mkdir.*nothing was run"):
        load_dataset(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\x80\x02}r\xff\xff\xff\x0f.",
        pickle.dumps([1, 2]),
        pickle.dumps({"data": np.zeros((1, 3072), object), "labels": [0]}),
        pickle.dumps({"data": np.zeros((1, 3072), "u1"), "labels": [3]}),
        pickle.dumps({"data": np.zeros((1, 3072), "u1"), "labels": [-1]}),
        pickle.dumps({"data": np.zeros((2, 3072), "u1"), "labels": [0]}),
    ],
    ids=["empty", "huge slot", "list", "objects", "label too high", "negative label", "too few labels"],
)
def test_a_damaged_batch_is_named(tmp_path, content):
    folder = write_cifar(tmp_path / "cifar", IMAGES, LABELS)
    (folder / "data_batch_2").write_bytes(content)
    with pytest.raises(UserError, match="data_batch_2 is damaged"):
        load_dataset(folder)


def test_half_a_cifar_folder_is_refused(tmp_path):
    folder = write_cifar(tmp_path / "cifar", IMAGES, LABELS, binary=True)
    os.truncate(folder / "test_batch.bin", 4000)
    with pytest.raises(UserError, match="test_batch.bin is damaged"):
        load_dataset(folder)
    (folder / "data_batch_4.bin").unlink()
    with pytest.raises(UserError, match="without 'data_batch_4.bin'"):
        load_dataset(folder)


@pytest.mark.parametrize("suffix", ["tar", "zip"])
@pytest.mark.parametrize("name", ["../x", "a/../../x", "..\\x", "{folder}/x"])
def test_a_member_outside_the_archive_is_refused(tmp_path, home, suffix, name):
    path, name = tmp_path / f"data.{suffix}", name.format(folder=tmp_path)
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, b"")
    else:
        with tarfile.open(path, "w") as archive:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(UserError, match="leads outside"):
        load_dataset(path)
    assert [file for folder in (tmp_path, home) for file in folder.rglob("*") if file.is_file()] == [path]


def test_a_link_in_an_archive_is_refused(tmp_path):
    link = tarfile.TarInfo("cats")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(UserError, match="a link"):
        load_dataset(tmp_path / "data.tar")


def test_an_archive_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 10_000)
    archive = shutil.make_archive(str(tmp_path / "a"), "zip", write_cifar(tmp_path / "cifar", IMAGES, LABELS))
    with pytest.raises(UserError, match="limit of 10,000"):
        load_dataset(archive)


@pytest.mark.parametrize("suffix", [".gz", ""])
def test_idx_files(tmp_path, suffix):
    images, labels = digits(120)
    folder = write_idx(tmp_path / "MNIST" / "raw", images, labels, suffix)
    (folder / f"t10k-images-idx3-ubyte{suffix}").rename(folder / "t10k-images.idx3-ubyte")
    dataset = load_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.test.images, images[90:])
    assert names_of(dataset) == [str(label) for label in labels[:90]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b[:-1], "ends too soon"),
        (lambda b: b + b"\0", "longer than its header"),
        (lambda b: b"<html>" + b, "not an IDX file"),
        (lambda b: b[:4] + struct.pack(">I", 14) + b[8:], "14 images for 15 labels"),
        (lambda b: b[:8] + struct.pack(">I", 2**31) + b[12:], "past the limit"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, change, message):
    path = write_idx(tmp_path / "mnist", *digits(), "") / "train-images-idx3-ubyte"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=f"train-images.*{message}"):
        load_dataset(path.parent)


def test_a_wrong_name_gets_the_nearest_one():
    with pytest.raises(UserError, match="did you mean cifar10"):
        load_dataset("CIFAR-10")


def test_the_packaged_digits_are_balanced_and_never_mirrored():
    dataset = load_dataset("digits")
    assert (dataset.shape, dataset.mirror_safe) == ((28, 28, 1), False)
    assert np.bincount(dataset.train.labels).tolist() == [1000] * 10
    assert np.bincount(dataset.test.labels).tolist() == [200] * 10


def test_emnist_is_turned_upright(tmp_path):
    images, labels = digits(120)
    for path in list(write_idx(tmp_path / "gzip", images.swapaxes(1, 2), labels).iterdir()):
        path.rename(path.with_name(f"emnist-digits-{path.name}"))
    np.testing.assert_array_equal(load_dataset(tmp_path).train.images, images[:90])


def test_a_folder_of_several_data_sets_is_refused(tmp_path):
    write_cifar(tmp_path / "cifar", IMAGES, LABELS), write_idx(tmp_path / "mnist", *digits())
    with pytest.raises(UserError, match="several data sets.*cifar.*mnist"):
        load_dataset(tmp_path)
