import json

import numpy as np
import pytest
from data_samples import digits, pictures, table, text, write_photos
from PIL import Image, ImageOps

from cnn_raw.data import Dataset, Framing, Split, read_inputs
from cnn_raw.errors import UserError

IMAGES, LABELS = digits(300)
SHAPE = (28, 28, 1)
FRAMING = Framing(**json.loads(json.dumps(Framing.fit(Dataset("", Split(IMAGES, LABELS))).state())))


def read(folder, photos, framing=FRAMING):
    for k, photo in enumerate(photos):
        photo.save(folder / f"{k}.png", compress_level=0)
    return read_inputs([folder], SHAPE, framing)


@pytest.mark.parametrize("inverted", [False, True])
def test_an_image_of_the_networks_size_keeps_every_pixel(tmp_path, inverted):
    inputs = read(tmp_path, [Image.fromarray((255 - x if inverted else x)[..., 0]) for x in IMAGES[:40]])
    np.testing.assert_array_equal(inputs.images, IMAGES[:40])
    assert inputs.notes == ["40 of 40 images inverted to match the training data"] * inverted


def shaded_paper():
    light = np.linspace(120, 200, 600) + np.random.default_rng(0).normal(0, 3, (400, 600))
    return Image.fromarray(light.astype(np.uint8)).convert("RGBA")


@pytest.mark.parametrize(
    ("paper", "ink", "inverted"),
    [
        (Image.new("RGBA", (600, 400), "white"), "navy", True),
        (Image.new("RGBA", (600, 400)), "black", True),
        (Image.new("RGBA", (600, 400), (255, 255, 255, 0)), "white", False),
        (Image.new("RGBA", (600, 400), "black"), "white", False),
        (shaded_paper(), "#222", True),
    ],
    ids=["white", "transparent", "white on transparent", "blackboard", "shaded paper"],
)
def test_a_large_digit_off_centre_comes_back_as_it_was(tmp_path, paper, ink, inverted):
    photos = [paper.copy() for _ in range(6)]
    for photo, image in zip(photos, IMAGES, strict=False):
        photo.paste(ink, (370, 10), ImageOps.scale(Image.fromarray(image[..., 0]), 8))
        photo.paste(ink, (30, 350, 32, 352))  # a speck
    inputs = read(tmp_path, photos)
    likeness = np.corrcoef(inputs.images.reshape(6, -1), IMAGES[:6].reshape(6, -1))[:6, 6:]
    assert likeness.diagonal().min() > 0.85
    assert "centred" in inputs.notes[0] and ("inverted" in inputs.notes[0]) == inverted


def test_a_blank_page_stays_blank(tmp_path):
    assert np.ptp(read(tmp_path, [Image.new("L", (90, 70), "white")]).images) == 0


def test_photographs_are_never_reframed():
    colour, labels = pictures(50)
    assert (
        Framing.fit(Dataset("", Split(colour, labels)))
        == Framing.fit(Dataset("", Split(colour[..., :1], labels)))
        == Framing()
    )


def test_inputs_of_every_kind_keep_their_order(tmp_path):
    (tmp_path / "rows.csv").write_text(text(table(IMAGES[:2], LABELS[:2])))
    np.save(tmp_path / "stack.npy", IMAGES[13:14])
    folder = write_photos(tmp_path / "photos", IMAGES[2:13], [0] * 11)
    inputs = read_inputs([tmp_path / "rows.csv", folder, tmp_path / "stack.npy"], SHAPE, FRAMING)
    np.testing.assert_array_equal(inputs.images, IMAGES[:14])
    assert (inputs.names[1], inputs.names[12]) == (f"{tmp_path}/rows.csv:2", f"{folder}/plane/10.png")


def test_bad_inputs_are_named(tmp_path):
    for name, message in (("nothing.png", "no file or folder"), (".", "holds no photos")):
        with pytest.raises(UserError, match=message):
            read_inputs([tmp_path / name], SHAPE)
    (tmp_path / "a.jpg").touch()
    (tmp_path / "b.jpg").write_text("<html>")
    with pytest.raises(UserError, match="a.jpg.*empty.*b.jpg.*not a known image"):
        read_inputs([tmp_path], SHAPE)
