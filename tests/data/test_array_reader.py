import io
import zipfile

import numpy as np
import pytest
from data_samples import digits, names_of, pictures, write_svhn

from cnn_raw.data import limits, load_dataset, read_inputs
from cnn_raw.errors import UserError

GREY, LABELS = digits(12)
COLOUR, _ = pictures(12, 16, 16)


def load(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return load_dataset(folder / "data.npz")


FORMS = {
    "NHWC": lambda x: x,
    "no channel axis": lambda x: x.squeeze(),
    "flat": lambda x: x.reshape(len(x), -1),
    "channels first": lambda x: x.transpose(0, 3, 1, 2).copy(),
    "flat planes": lambda x: x.transpose(0, 3, 1, 2).reshape(len(x), -1),
    "Fortran order": np.asfortranarray,
    "float64 in 0..1": lambda x: x / 255,
    "float16 in 0..1": lambda x: (x / 255).astype("f2"),
    "float32 in 0..255": lambda x: x.astype("f4"),
    "big-endian integers": lambda x: x.astype(">i8"),
}


@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_images(tmp_path, monkeypatch, form, images):
    monkeypatch.setattr(limits, "BLOCK_VALUES", 4000)
    dataset = load(tmp_path, x_train=FORMS[form](images), y_train=LABELS)
    np.testing.assert_array_equal(dataset.train.images, images)
    assert names_of(dataset) == [str(label) for label in LABELS]


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_survive(tmp_path, seed):
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (rng.integers(2, 9), *rng.integers(5, 40, 2), rng.integers(1, 5)), np.uint8)
    stored = images.transpose(0, 3, 1, 2) if seed % 2 else images
    dataset = load(tmp_path, x_train=stored, y_train=np.arange(len(images)))
    np.testing.assert_array_equal(dataset.train.images, images)


@pytest.mark.parametrize("dtype", [bool, "u1", "f4"])
def test_masks_do_not_come_out_black(tmp_path, dtype):
    dataset = load(tmp_path, x_train=(GREY > 99).astype(dtype), y_train=LABELS)
    np.testing.assert_array_equal(dataset.train.images, 255 * (GREY > 99))


def test_a_dark_first_block_does_not_decide_the_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_VALUES", 784)
    images = np.concatenate([GREY[:1] > 99, GREY[1:]])
    np.testing.assert_array_equal(load(tmp_path, x_train=images, y_train=LABELS).train.images, images)


Y = np.arange(12) % 3


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (Y[:, None], "0 1 2"),
        (Y.astype("f4"), "0 1 2"),
        (np.eye(3)[Y], "0 1 2"),
        (Y + 1, "1 2 3"),
        (np.array([-1, 2, 10])[Y], "-1 2 10"),
        (np.array(["ant", "bee", "猫"])[Y], "ant bee 猫"),
        (np.array([b"ant", b"bee", b"cow"])[Y], "ant bee cow"),
        (np.array(["A", "a", "b"])[Y], "A a b"),
    ],
)
def test_every_form_of_labels(tmp_path, labels, classes):
    dataset = load(tmp_path, x_train=GREY, y_train=labels)
    assert dataset.class_names == tuple(classes.split())
    np.testing.assert_array_equal(dataset.train.labels, Y)


@pytest.mark.parametrize("keys", ["x_{} y_{}", "X_{} Y_{}", "{}_images {}_labels"])
def test_splits_are_found_by_name(tmp_path, keys):
    arrays = {}
    for split, rows in (("train", slice(6)), ("val", slice(7, 9)), ("test", slice(11, 12))):
        arrays |= zip(keys.format(split, split).split(), (GREY[rows], Y[rows]), strict=True)
    dataset = load(tmp_path, **arrays)
    assert (names_of(dataset, "val"), names_of(dataset, "test")) == (["1", "2"], ["2"])
    np.testing.assert_array_equal(read_inputs([tmp_path / "data.npz"], (28, 28, 1)).images, GREY[11:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x_train": np.pad([[[300]]], ((0, 11), (7, 20), (8, 19))) + GREY[..., 0] // 255},
            r"\[0, 7, 8\] of x_train.* is 300",
        ),
        ({"x_train": np.where(GREY == 0, np.nan, GREY)}, "is nan"),
        ({"x_train": GREY.reshape(12, -1)[:, :700]}, "save it as"),
        ({"x_train": np.zeros((12, 3, 9, 3))}, "save it as"),
        ({"x_train": GREY[:0]}, "shape"),
        ({"y_train": Y[:5]}, "12 rows for 5 labels"),
        ({"y_train": Y / 2}, "row 1 .* neither a whole number"),
        ({"y_train": np.where(Y, Y, np.nan)}, "row 0 .* missing"),
        ({"y_train": np.ones((12, 3))}, "not one-hot"),
        ({"y_train": Y.astype(object)}, "object"),
        ({"y_train": Y * 0}, "two classes"),
        ({"x_test": GREY, "y_test": Y + 1}, "'3'.*no such class"),
        ({"x_test": COLOUR, "y_test": Y}, "one shape"),
        ({"x_val": GREY}, "no y_val"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, **{"x_train": GREY, "y_train": Y, **arrays})


@pytest.mark.parametrize("shape", [(10**9, 28, 28), (12, 5000, 5000), (12, 100, 200, 200)])
def test_a_header_past_a_limit_is_refused_before_any_reading(tmp_path, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"shape": shape, "fortran_order": False, "descr": "|u1"})
    np.savez(tmp_path / "data.npz", y_train=Y)
    with zipfile.ZipFile(tmp_path / "data.npz", "a") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(UserError, match="past the limit"):
        load_dataset(tmp_path / "data.npz")


def test_too_many_classes_are_refused(tmp_path):
    with pytest.raises(UserError, match="classes .* past the limit"):
        load(tmp_path, x_train=np.zeros((30_001, 4, 4), "u1"), y_train=np.arange(30_001))


def test_other_data_is_brought_to_a_runs_shape_and_classes(tmp_path):
    np.savez(tmp_path / "data.npz", x_test=np.full((2, 9, 9), 77), y_test=["b", "b"])
    dataset = load_dataset(tmp_path / "data.npz", like=((6, 5, 3), ("c", "b", "a")))
    np.testing.assert_array_equal(dataset.test.images, np.full((2, 6, 5, 3), 77))
    assert dataset.test.labels.tolist() == [1, 1]
    with pytest.raises(UserError, match="the run has no such class"):
        load_dataset(tmp_path / "data.npz", like=((6, 5, 3), ("x", "y")))


@pytest.mark.parametrize(
    "names",
    [
        "X_{}.npy y_{}.npy",
        "{}Images.npy {}Labels.npy",
        "X{}.npy Y{}.npy",
        "{}/x.npy {}/y.npy",
        "k-{}-imgs.npz k-{}-labels.npz",
    ],
)
def test_a_folder_of_one_file_an_array(tmp_path, names):
    for split, rows in (("train", slice(9)), ("test", slice(9, None))):
        for name, array in zip(names.format(split, split).split(), (GREY[rows], Y[rows]), strict=True):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (np.save if name.endswith("npy") else np.savez)(tmp_path / name, array)
    np.save(tmp_path / "class_weights.npy", np.ones(3))
    dataset = load_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.test.images, GREY[9:])
    np.testing.assert_array_equal(dataset.train.labels, Y[:9])
    with pytest.raises(UserError, match="no y_train.*folder"):
        load_dataset(tmp_path / names.format("train", "train").split()[0])


def test_svhn_whose_ten_is_the_digit_0(tmp_path):
    images, _ = pictures(12)
    for name, rows in (("train", slice(10)), ("test", slice(9, None)), ("extra", slice(2))):
        write_svhn(tmp_path / f"{name}_32x32.mat", images[rows], np.arange(12)[rows] % 10, name == "test")
    dataset = load_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.train.images, images[:10])
    assert (dataset.class_names, names_of(dataset, "test")) == (tuple("0123456789"), list("901"))
    np.testing.assert_array_equal(read_inputs([tmp_path / "test_32x32.mat"], (32, 32, 3)).images, images[9:])


def test_the_order_of_flat_colour_can_be_given(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (12, 3, 8, 8), np.uint8)
    np.savez(tmp_path / "data.npz", x=noise.reshape(12, -1), y=Y)
    np.testing.assert_array_equal(
        load_dataset(tmp_path, layout="planes").train.images, noise.transpose(0, 2, 3, 1)
    )
