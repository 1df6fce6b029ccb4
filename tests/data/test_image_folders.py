import os
import shutil

import numpy as np
import pytest
from data_samples import NAMES, digits, names_of, pictures, write_photos
from PIL import Image

from cnn_raw.data import load_dataset, read_inputs
from cnn_raw.data.readers import photos
from cnn_raw.errors import UserError

IMAGES, LABELS = pictures(6, 20, 24)
IN_ORDER = IMAGES[[2, 5, 1, 4, 0, 3]]  # bird, car, plane


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path / "photos", IMAGES, LABELS)


def test_litter_case_depth_and_links_change_nothing(root):
    clean = load_dataset(root)
    np.testing.assert_array_equal(clean.train.images, IN_ORDER)
    for litter in (
        ".ipynb_checkpoints/a.png",
        "car/.ipynb_checkpoints/a.png",
        "__MACOSX/car/a.png",
        "car/._1.png",
    ):
        (root / litter).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "car" / "1.png", root / litter)
    for litter in (".DS_Store", "car/Thumbs.db", "car/notes.txt", "labels.csv"):
        (root / litter).write_text("litter")
    (root / "empty").mkdir()
    (root / "car" / "loop").symlink_to(root)
    (root / "bird" / "2.png").rename(root / "bird" / "2.JPG")
    (root / "bird" / "5.png").rename(root / "bird" / "5")
    (root / "plane" / "a" / "b").mkdir(parents=True)
    (root / "plane" / "3.png").rename(root / "plane" / "a" / "b" / "3.png")
    assert load_dataset(root).fingerprint() == clean.fingerprint()


def test_a_run_inside_the_data_is_no_class(root):
    (root / "first_try" / "checkpoints").mkdir(parents=True)
    (root / "first_try" / "run.json").touch()
    shutil.copy(root / "car" / "1.png", root / "first_try" / "my_plot.png")
    np.testing.assert_array_equal(load_dataset(root).train.images, IN_ORDER)


@pytest.mark.parametrize("folder", ["runs", "runs/sprint"])
def test_a_class_may_be_named_runs(root, folder):
    (root / "runs").mkdir()
    (root / "car").replace(root / folder)
    assert names_of(load_dataset(root)).count("runs") == 2


def test_classes_named_like_splits_are_read_as_the_message_says(root):
    (root / "car").rename(root / "valid")
    with pytest.raises(UserError, match="move them into a train folder"):
        load_dataset(root)
    shutil.copytree(root, root.with_name("moved") / "train")
    assert load_dataset(root.with_name("moved")).class_names == ("bird", "plane", "valid")


def test_a_zip_of_the_folder(root, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "photos"), "zip", tmp_path, "photos")
    assert load_dataset(archive).fingerprint() == load_dataset(root).fingerprint()


def transparent_palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 9, 9, 9])
    image.putpixel((7, 7), 0)
    return image


@pytest.mark.parametrize(
    ("image", "options", "seen"),
    [
        (Image.new("RGB", (8, 8), (200, 100, 0)), {"format": "GIF"}, (200, 100, 0)),
        (Image.new("RGB", (8, 8), (200, 100, 0)), {"format": "WEBP", "lossless": True}, (200, 100, 0)),
        (Image.new("RGB", (8, 8), (200, 100, 0)), {"format": "BMP"}, (200, 100, 0)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"format": "JPEG"}, (255, 0, 0)),
        (Image.new("L", (8, 8), 90), {"format": "PNG"}, (90, 90, 90)),
        (Image.new("1", (8, 8), 1), {"format": "PNG"}, (255, 255, 255)),
        (Image.new("I;16", (8, 8), 90 * 257), {"format": "PNG"}, (90, 90, 90)),
        (Image.new("I;16", (8, 8), 90 * 257), {"format": "TIFF"}, (90, 90, 90)),
        (Image.new("F", (8, 8), 0.2), {"format": "TIFF"}, (51, 51, 51)),
        (Image.new("RGBA", (8, 8), (0, 0, 255, 51)), {"format": "PNG"}, (204, 204, 255)),
        (Image.new("LA", (8, 8), (0, 51)), {"format": "PNG"}, (204, 204, 204)),
        (transparent_palette(), {"format": "PNG"}, (9, 9, 9)),
        (transparent_palette(), {"format": "PNG", "transparency": 1}, (255, 255, 255)),
    ],
)
def test_a_file_is_decoded_by_content_to_what_a_viewer_shows(root, image, options, seen):
    image.save(root / "bird" / "0.jpg", **options)
    np.testing.assert_allclose(load_dataset(root, image_size=8).train.images[0, 0, 0], seen, atol=1)


def test_all_eight_orientations_are_upright_in_training_and_prediction(tmp_path):
    x = IMAGES[0]
    turned = x.transpose(1, 0, 2)
    stored = [
        x,
        x[:, ::-1],
        x[::-1, ::-1],
        x[::-1],
        turned,
        turned[::-1],
        turned[::-1, ::-1],
        turned[:, ::-1],
    ]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        (folder := tmp_path / str(orientation)).mkdir()
        Image.fromarray(pixels).save(folder / "a.jpg", exif=exif, quality=100, subsampling=0)
    trained_on = load_dataset(tmp_path).train.images
    np.testing.assert_allclose(trained_on.astype(int), np.stack([x] * 8), atol=5)
    np.testing.assert_array_equal(read_inputs([tmp_path], x.shape).images, trained_on)


def test_all_bad_files_are_listed_and_skipped_only_on_request(root):
    (root / "bird" / "empty.jpg").touch()
    (root / "car" / "page.png").write_text("<html>")
    (root / "car" / "gone.png").symlink_to(root / "nowhere")
    for name in ("cut.jpg", "cut.png"):
        Image.fromarray(IMAGES[0]).save(root / "plane" / name)
        os.truncate(root / "plane" / name, (root / "plane" / name).stat().st_size - 80)
    listing = "5 of 11.*empty.jpg.*gone.png.*page.png.*cut.jpg.*cut.png"
    with pytest.raises(UserError, match=f"{listing}.*--skip_bad"):
        load_dataset(root)
    for _ in ("decoded", "cached"):
        dataset = load_dataset(root, skip_bad=True)
        np.testing.assert_array_equal(dataset.train.images, IN_ORDER)
        assert names_of(dataset) == ["bird", "bird", "car", "car", "plane", "plane"]
        assert "cut.png" in dataset.notes[-1]


def test_a_photo_past_the_limit_is_refused(root, monkeypatch):
    monkeypatch.setattr(photos, "MAX_PHOTO_PIXELS", 400)
    with pytest.raises(UserError, match="limit of 400"):
        load_dataset(root)


@pytest.mark.parametrize(
    "folders",
    [
        "train val test",
        "Training Validation TEST",
        "train_data/train train_data/valid train_data/test",
        "seg_train/seg_train seg_val/seg_val seg_test/seg_test",
    ],
)
def test_labels_map_by_name_between_splits(tmp_path, folders):
    train, val, test = (tmp_path / name for name in folders.split())
    write_photos(train, IMAGES, LABELS)
    write_photos(val, IMAGES[:2], [0, 0], names=["Plane"])
    write_photos(test, IMAGES[:2], [0, 1])
    dataset = load_dataset(tmp_path)
    assert (names_of(dataset, "val"), names_of(dataset, "test")) == (["plane", "plane"], ["car", "plane"])
    write_photos(test, IMAGES[:1], [0], names=["ship"])
    with pytest.raises(UserError, match="'ship'.*no such class"):
        load_dataset(tmp_path)


def test_unlabelled_test_photos_are_left_out_with_a_note(tmp_path):
    write_photos(tmp_path / "train", IMAGES, LABELS)
    write_photos(tmp_path, IMAGES[:1], [0], names=["test"])
    dataset = load_dataset(tmp_path)
    assert dataset.test is None and "no class folder" in dataset.notes[-1]


@pytest.mark.parametrize("names", [("car", "plane", "train"), ("$x$", "<script>", "猫"), ("2", "10", "11")])
def test_odd_class_names_stay_as_they_are(tmp_path, names):
    assert load_dataset(write_photos(tmp_path, IMAGES, LABELS, names=names)).class_names == names


@pytest.mark.parametrize("names", [("train", "val", "test"), ("cats", "dogs", "test"), ("a", "a", "a")])
def test_folders_that_are_no_classes_are_refused(tmp_path, names):
    with pytest.raises(UserError, match="class"):
        load_dataset(write_photos(tmp_path, IMAGES, LABELS, names=names))


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [([(96, 96)] * 3, (96, 96)), ([(300, 400)] * 3, (48, 64)), ([(300, 400), (90, 70), (50, 500)], (64, 64))],
)
def test_the_default_size(tmp_path, sizes, shape):
    write_photos(tmp_path, [pictures(1, *size)[0][0] for size in sizes], range(3), ["jpg"])
    assert load_dataset(tmp_path).shape == (*shape, 3)
    assert load_dataset(tmp_path, image_size=(10, 12)).shape == (10, 12, 3)


def test_images_stay_grey_until_one_has_colour(tmp_path):
    images, _ = digits(6)
    assert load_dataset(write_photos(tmp_path, images, LABELS)).shape == (28, 28, 1)
    Image.new("RGB", (28, 28), "red").save(tmp_path / NAMES[0] / "9.png")
    assert load_dataset(tmp_path).shape == (28, 28, 3)


def test_keeping_proportions_cuts_the_centre_in_training_and_prediction(root):
    trained_on = load_dataset(root, image_size=20, keep_proportions=True).train.images
    np.testing.assert_array_equal(trained_on, IN_ORDER[:, :, 2:22])
    np.testing.assert_array_equal(read_inputs([root], (20, 20, 3), keep_proportions=True).images, trained_on)
