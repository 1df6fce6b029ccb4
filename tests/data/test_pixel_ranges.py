"""Pixels that are not 8-bit, and the formats that need an extra."""

import struct
import sys
import zlib

import data_samples
import numpy as np
import pytest
from data_samples import NAMES, names_of, pictures, table, text, write_files, write_parquet

from cnn_raw.data import load_dataset, read_inputs
from cnn_raw.errors import UserError

# Four images that together hold every level: two dark, then two bright.
LEVELS = (
    np.random.default_rng(0).permuted(np.repeat(np.arange(256), 4).reshape(4, 256), axis=1).reshape(4, 16, 16)
)
SCALES = {
    "10 bits": lambda x: (x * 4).astype("u2"),
    "12 bits": lambda x: (x * 16).astype("u2"),
    "14 bits": lambda x: (x * 64).astype("u2"),
    "16 bits": lambda x: (x * 257).astype("u2"),
    "8 bits in 16": lambda x: x.astype("u2"),
    "a narrow band": lambda x: (29_000 + 3 * x).astype("u2"),
    "signed": lambda x: (x * 12 - 1024).astype("i4"),
    "counts": lambda x: (400 + 10.0 * x).astype("f4"),
    "0..1": lambda x: (x / 255).astype("f4"),
    "tiny": lambda x: (x * 1e-6).astype("f4"),
    "standardized": lambda x: ((x - 120) / 60).astype("f4"),
}


def write_as(kind, root, images):
    """Gives the source, and a file that holds the first image alone."""
    if kind == "tif":
        return write_files(root, {f"{k // 2}/{k}.tif": x for k, x in enumerate(images)}), root / "0" / "0.tif"
    for name, count in (("all", 4), ("one", 1)):
        x, y = images[:count], np.arange(count) // 2
        np.savez(root / name, x=x, y=y) if kind == "npz" else write_files(
            root, {f"{name}.csv": text(table(x, y))}
        )
    return root / f"all.{kind}", root / f"one.{kind}"


@pytest.mark.parametrize("kind", ["tif", "npz", "csv"])
@pytest.mark.parametrize("scale", SCALES)
def test_one_range_fills_the_levels_and_predict_uses_it(tmp_path, scale, kind):
    source, darkest = write_as(kind, tmp_path, SCALES[scale](LEVELS))
    dataset = load_dataset(source)
    np.testing.assert_array_equal(dataset.train.images[..., 0], LEVELS)
    alone = read_inputs([darkest], dataset.shape, pixel_range=dataset.pixel_range)
    np.testing.assert_array_equal(alone.images, dataset.train.images[:1])


@pytest.mark.parametrize("kind", ["tif", "npz"])
@pytest.mark.parametrize(
    ("scale", "stray"), [("12 bits", 65535), ("10 bits", 1400), ("counts", 1e9), ("counts", -500)]
)
def test_a_stray_value_does_not_change_the_scale(tmp_path, scale, stray, kind):
    images = SCALES[scale](LEVELS)
    images[1, 5, 5] = stray
    found = load_dataset(write_as(kind, tmp_path, images)[0]).train.images[..., 0]
    assert np.argwhere(found != LEVELS).tolist() == [[1, 5, 5]]


@pytest.mark.parametrize("gap", [np.nan, -9999, -3.4e38])
def test_gaps_in_a_map_are_black(tmp_path, gap):
    images = SCALES["counts"](LEVELS)
    images[1, :8] = gap
    found = load_dataset(write_as("tif", tmp_path, images)[0]).train.images[..., 0]
    np.testing.assert_array_equal(found, np.where(images >= 400, LEVELS, 0))


def test_the_range_comes_from_the_training_images_alone(tmp_path):
    images = SCALES["10 bits"](LEVELS)
    write_files(
        tmp_path,
        {f"train/{k // 2}/{k}.png": x for k, x in enumerate(images)} | {"test/0/0.png": images[3] * 2},
    )
    dataset = load_dataset(tmp_path)
    assert (dataset.pixel_range, dataset.test.images.min()) == ((0, 1020), 255)


def png_of_16_bit_colour(image):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">2I5B", image.shape[1], image.shape[0], 16, 2, 0, 0, 0))
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in image)
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")


def banded(count):
    return np.stack([np.roll(LEVELS, k, 2) for k in range(count)], 3)


def test_12_bits_in_a_colour_png(tmp_path):
    write_files(
        tmp_path, {f"{k // 2}/{k}.png": png_of_16_bit_colour(x * 16) for k, x in enumerate(banded(3))}
    )
    np.testing.assert_array_equal(load_dataset(tmp_path).train.images, banded(3))


@pytest.mark.parametrize(
    ("count", "dtype", "first", "options"),
    [
        (13, "u2", False, {"photometric": "minisblack", "planarconfig": "contig"}),
        (13, "u2", True, {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib"}),
        (5, "f4", True, {"photometric": "minisblack"}),  # a page a band
        (2, "u1", False, {"photometric": "minisblack", "planarconfig": "contig"}),
        (4, "u1", False, {"photometric": "rgb", "extrasamples": [0]}),
        (3, "u2", False, {"photometric": "rgb"}),
        (3, "u2", False, {"photometric": "rgb", "byteorder": ">"}),
        (3, "u2", False, {"photometric": "rgb", "compression": "zlib"}),
        (3, "u2", True, {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_every_band_of_a_tiff_is_read(tmp_path, count, dtype, first, options):
    tifffile = pytest.importorskip("tifffile")
    for k, image in enumerate((banded(count) * (1 if dtype == "u1" else 16)).astype(dtype)):
        (tmp_path / str(k // 2)).mkdir(exist_ok=True)
        tifffile.imwrite(
            tmp_path / f"{k // 2}/{k}.tif", image.transpose(2, 0, 1) if first else image, **options
        )
    np.testing.assert_array_equal(load_dataset(tmp_path).train.images, banded(count))
    assert load_dataset(tmp_path, image_size=8).shape == (8, 8, count)


IMAGES, LABELS = pictures(6, 32, 48)


def write_heic(root):
    pytest.importorskip("pillow_heif")
    data_samples.write_heic(root, IMAGES[:2])


def test_heic(tmp_path):
    write_heic(tmp_path)
    assert np.abs(load_dataset(tmp_path).train.images.astype(int) - IMAGES[:2]).mean() < 2


@pytest.mark.parametrize("names", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_parquet_files_as_hugging_face_keeps_them(tmp_path, names):
    pytest.importorskip("pyarrow")
    write_parquet(tmp_path / names.format("train", 0), IMAGES[:3], label=LABELS[:3], id=[7, 8, 9])
    write_parquet(tmp_path / names.format("train", 1), IMAGES[3:5], label=LABELS[3:5])
    write_parquet(tmp_path / names.format("validation", 0), IMAGES[5:], label=LABELS[5:])
    test = write_parquet(tmp_path / names.format("test", 0), IMAGES[:2], label=[-1, -1])
    dataset = load_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.train.images, IMAGES[:5])
    assert (names_of(dataset), names_of(dataset, "val"), dataset.test) == (
        [*NAMES, *NAMES[:2]],
        ["bird"],
        None,
    )
    np.testing.assert_array_equal(read_inputs([test], dataset.shape).images, IMAGES[:2])


def test_a_parquet_file_with_two_labels_and_a_split(tmp_path):
    pytest.importorskip("pyarrow")
    columns = {"fine": LABELS, "coarse": LABELS // 2, "split": ["test", *["train"] * 5]}
    path = write_parquet(tmp_path / "all.parquet", IMAGES, **columns)
    with pytest.raises(UserError, match="'fine', 'coarse'.*--label_column"):
        load_dataset(path)
    dataset = load_dataset(path, label_column="coarse")
    assert (names_of(dataset), names_of(dataset, "test")) == (list("01001"), ["0"])


@pytest.mark.parametrize(
    ("module", "message", "write"),
    [
        ("pillow_heif", "HEIC.*pip install pillow-heif", write_heic),
        ("pyarrow.parquet", "Parquet.*pip install pyarrow", lambda root: (root / "train.parquet").touch()),
        (
            "tifffile",
            "bands.*pip install tifffile",
            lambda root: write_files(root, dict.fromkeys(["a/1.tif", "b/1.tif"], b"II*\0")),
        ),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, message, write):
    write(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path)


def test_a_saturated_frame_does_not_change_the_scale(tmp_path):
    write_as(
        "tif", write_files(tmp_path, {"1/9.tif": np.full((16, 16), 65535, "u2")}), SCALES["12 bits"](LEVELS)
    )
    np.testing.assert_array_equal(load_dataset(tmp_path).train.images[:4, ..., 0], LEVELS)
