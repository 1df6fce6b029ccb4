"""A run's own data, and other files read as it was."""

import json

import numpy as np
import pytest
from data_samples import digits, pictures, table, text, write_files, write_idx, write_photos

from cnn_raw import preset
from cnn_raw.analysis.prediction import Predictions
from cnn_raw.data import Dataset, Split
from cnn_raw.data.readers import shaping
from cnn_raw.experiment import splits
from cnn_raw.figures import MARK

DIGITS, LABELS = digits(200)
GREY = pictures(12, 8, 8)[0][..., 0]


def begun(source, **settings):
    """What a run keeps: its recipe and its record. And its data."""
    recipe = preset("raw").replace(data=source, **settings)
    dataset = splits.load_splits(recipe)
    return (
        recipe,
        json.loads(json.dumps(splits.data_record(dataset) | {"recipe": {"data": recipe.data}})),
        dataset,
    )


def spots(side, count=36):
    """Noisy frames with a bright, a faint or no spot in the middle."""
    rng, away = np.random.default_rng(0), np.hypot(*(np.indices((side, side)) - side / 2))
    frames = [
        20 + (170, 45, 0)[k % 3] * (away < side / 4) + rng.normal(0, 9, away.shape) for k in range(count)
    ]
    return np.clip(frames, 0, 255).astype(np.uint8)[..., None]


@pytest.mark.parametrize(
    ("images", "settings"),
    [
        (spots(150), {}),
        (spots(32), {}),
        (np.kron(255 - DIGITS[:36], np.ones((1, 5, 5, 1), np.uint8)), {}),
        (np.concatenate([DIGITS[:-1], 255 - DIGITS[-1:]]), {}),
        (spots(32).astype("u2") * 9, {}),
        (pictures(9, 40, 70)[0], {"image_size": 24, "keep_proportions": True}),
    ],
    ids=["spots", "small spots", "large drawings", "digits, one inverted", "12 bits", "cut to the centre"],
)
def test_a_file_gives_the_same_pixels_to_train_evaluate_and_predict(tmp_path, images, settings):
    write_photos(tmp_path / "train", images, np.arange(len(images)) % 3)
    write_photos(tmp_path / "test", images[-6:], np.arange(6) % 3)
    recipe, info, dataset = begun(tmp_path, **settings)
    np.testing.assert_array_equal(
        splits.other_data(tmp_path / "test", recipe, info).train.images, dataset.test.images
    )
    np.testing.assert_array_equal(
        splits.inputs_for([tmp_path / "test"], recipe, info).images, dataset.test.images
    )


def test_frames_trained_on_as_an_array_are_not_reframed_as_photos(tmp_path):
    np.savez(tmp_path / "spots.npz", x=spots(64), y=np.arange(36) % 3)
    recipe, info, _ = begun(tmp_path / "spots.npz", image_size=32)
    write_photos(tmp_path / "photos", spots(64), [0] * 36)
    found = splits.inputs_for([tmp_path / "photos"], recipe, info).images
    np.testing.assert_array_equal(found, splits.read_source(recipe).train.images)


@pytest.mark.parametrize("source", ["digits", "train.csv", "pngs"])
def test_black_on_white_digits_are_the_same_for_evaluate_and_predict(tmp_path, monkeypatch, source):
    monkeypatch.chdir(write_files(tmp_path, {"train.csv": text(table(DIGITS, LABELS))}))
    write_photos(tmp_path / "pngs", DIGITS, LABELS, names="0123456789")
    recipe, info, _ = begun(source)
    write_photos(tmp_path / "white", 255 - DIGITS[:9], [0] * 9, names="7")
    np.testing.assert_array_equal(splits.other_data("white", recipe, info).train.images, DIGITS[:9])
    np.testing.assert_array_equal(splits.inputs_for(["white"], recipe, info).images, DIGITS[:9])


def test_naming_a_limited_runs_data_scores_all_that_it_held_out():
    recipe, info, dataset = begun("digits", limit=200)
    whole = splits.other_data("digits", recipe, info)
    assert (len(whole.val), len(whole.test)) == (2000, 2000)
    assert not np.isin(dataset.train.rows, whole.val.rows).any()


@pytest.mark.parametrize(("source", "skip_bad"), [("digits", False), ("photos", False), ("photos", True)])
def test_a_limit_decodes_only_what_it_uses(tmp_path, monkeypatch, source, skip_bad):
    monkeypatch.chdir(write_photos(tmp_path / "photos", *pictures(60, 8, 8)).parent)
    if skip_bad:
        write_files(tmp_path, {"photos/car/0.png": b"", "photos/bird/30.png": b""})
    recipe = preset("raw").replace(data=source, image_size=12, limit=10, skip_bad=skip_bad)
    right, fit, shapes = splits.load_splits(recipe, splits.read_source(recipe)), shaping.fit, []
    monkeypatch.setattr(
        shaping, "fit", lambda image, shape, crop: shapes.append(shape[0]) or fit(image, shape, crop)
    )
    assert splits.load_splits(recipe).fingerprint() == right.fingerprint()
    assert shapes.count(12) == (30 if source == "digits" else 20)


@pytest.mark.parametrize("data", ["classes", "table", "wrapped table"])
@pytest.mark.parametrize("out", [".", "report", "runs/a/b", "cat"])
def test_our_outputs_are_never_data(tmp_path, data, out):
    photos = {f"{('cat', 'dog')[k % 2]}/{k}.png": x for k, x in enumerate(GREY)}
    name = "inner/pixels.csv" if data == "wrapped table" else "pixels.csv"
    write_files(tmp_path, photos if data == "classes" else {name: text(table(GREY, np.arange(12) % 2))})
    recipe, info, _ = begun(tmp_path)
    figure = (tmp_path / "cat/0.png").read_bytes() if data == "classes" else b""
    outputs = dict.fromkeys(["figures/loss.png", "samples.png", "comparison.png"], figure + MARK.encode())
    outputs |= {"report.html": "", "diagram.svg": "", "comparison.csv": "recipe,seed\n", "model.onnx": ""}
    write_files(tmp_path / out, outputs | {"model/saved_model.pb": "", "model/variables/variables.index": ""})
    ids = ("id", [str(k) for k in range(12)])
    wrong = Predictions(list(photos), np.array([["dog"], ["dog"], ["cat"]] * 4), np.ones((12, 1)), (), ids)
    wrong.save(tmp_path / out / "guesses.csv")
    wrong.save(tmp_path / out / "train_answers.csv", kaggle=True)
    assert splits.original_splits(recipe, info).fingerprint() == info["fingerprint"]


def test_the_introduction_shows_layout_classes_and_splits_as_text(tmp_path):
    labels = "file,kind\n" + "".join(f"{k}.png,{('ant', 'bee' + chr(27))[k < 4]}\n" for k in range(12))
    write_files(tmp_path, {f"i/{k}.png": x for k, x in enumerate(GREY)} | {"t.csv": labels})
    sizes, layout, classes = splits.introduction(begun(tmp_path, val_fraction=0.25)[2])
    assert "9 training, 3 validation; 8x8x1" in sizes and "'t.csv'" in layout
    assert "ant (6), bee\\x1b (3)" in classes
    many = Dataset("many", Split(np.zeros((99, 1, 1, 1), "u1"), np.arange(99) % 50), class_names=("a",) * 50)
    assert "and 30 more (1 to 2)" in splits.introduction(many)[-1]


def files_as(pattern, change=lambda x: x):
    return lambda root: write_files(
        root, {pattern.format(k, k % 2, k % 3): change(x) for k, x in enumerate(GREY)}
    )


def write_emnist(root):
    for path in write_idx(root / "emnist", GREY[..., None], np.arange(12) % 2).iterdir():
        path.rename(path.with_name(f"emnist-letters-{path.name}"))


# Data that is now read in another way, with the start of the fingerprint that version 0.1 gave its splits
CHANGED = {
    "12 bits": (files_as("{1}/{0}.png", lambda x: x.astype("u2") * 16), "6af06b7855d5"),
    "counts": (files_as("{1}/{0}.tif", lambda x: x.astype("f4") * 2), "b05d5eb40f9d"),
    "folds": (files_as("fold{2}/{1}/{0}.png"), "a1635303b0eb"),
    "splits in the classes": (
        lambda root: [files_as("{1}/" + s + "/{0}.png")(root) for s in ("train", "test")],
        "5f2a00961f4e",
    ),
    "masks": (
        lambda root: [files_as("{1}/{0}" + end)(root) for end in (".png", "_mask.png")],
        "4b8faa64da0d",
    ),
    "a table beside shards": (
        lambda root: write_files(
            files_as("part{2}/{0}.png")(root),
            {"t.csv": "id,label\n" + text([str(k), "ab"[k % 2]] for k in range(12))},
        ),
        "5d8aa575216f",
    ),
    "a split column": (
        lambda root: write_files(
            root,
            {
                "t.csv": text(
                    [s, *row]
                    for s, row in zip(
                        ["split", *["train", "train", "test"] * 4],
                        table(GREY, np.arange(12) % 2),
                        strict=True,
                    )
                )
            },
        ),
        "6eff051c5fb4",
    ),
    "EMNIST": (write_emnist, "8c8a894441f8"),
    "dim floats": (
        lambda root: np.savez(root / "a.npz", x_train=GREY / 5000, y_train=np.arange(12) % 2),
        "2ad7fef4b2b3",
    ),
}


@pytest.mark.parametrize("case", CHANGED)
def test_a_run_of_version_0_1_reads_its_data_as_it_did(tmp_path, case):
    write, start = CHANGED[case]
    write(tmp_path)
    recipe = preset("raw").replace(data=tmp_path, val_fraction=0.1)
    info = {"recipe": {"data": recipe.data}, "framing": {"background": None, "extent": None}}
    dataset = splits.read_splits(recipe, splits.settings_of(recipe, info))
    assert dataset.fingerprint().startswith(start)
    info |= {
        "fingerprint": dataset.fingerprint(),
        "input_shape": dataset.shape,
        "class_names": dataset.class_names,
    }
    assert splits.original_splits(recipe, info).fingerprint() == info["fingerprint"]
    assert splits.other_data(tmp_path, recipe, info).fingerprint() == info["fingerprint"]
    if photos := sorted(tmp_path.glob("0/0.*")):
        seen = np.concatenate([dataset.train.images, dataset.val.images])
        assert (seen == splits.inputs_for(photos, recipe, info).images).all((1, 2, 3)).any()
