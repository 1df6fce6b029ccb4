"""Small data sets in each format, for the tests and for the scripts that fuzz and time the readers."""

import gzip
import io
import json
import pickle
import struct
from functools import cache

import numpy as np
from PIL import Image

from cnn_raw.data.readers.named import DIGITS

NAMES = ("plane", "car", "bird")


@cache
def digits(count=20):
    """uint8 [count, 28, 28, 1] and their labels."""
    with np.load(DIGITS) as arrays:
        return arrays["x_test"][:count, ..., None], arrays["y_test"][:count].astype(int)


def pictures(count=12, height=32, width=32, seed=0):
    """Smooth colour images, and labels 0, 1, 2, 0, ..."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 3, 3, 3), np.uint8)
    images = [Image.fromarray(x).resize((width, height), Image.Resampling.BICUBIC) for x in coarse]
    return np.stack(images), np.arange(count) % 3


def names_of(dataset, split="train"):
    return [dataset.class_names[label] for label in getattr(dataset, split).labels]


def table(images, labels):
    """Rows of cells, as in Kaggle's train.csv."""
    flat = images.reshape(len(images), -1)
    rows = [[str(label), *map(str, row)] for label, row in zip(labels, flat.tolist(), strict=True)]
    return [["label", *(f"pixel{k}" for k in range(flat.shape[1]))], *rows]


def text(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def write_cifar(folder, images, labels, *, hundred=False, binary=False, protocol=2):
    """The last batch, a sixth of CIFAR-10 or half of CIFAR-100, is the test split."""
    folder.mkdir(parents=True)
    files = ["train", "test"] if hundred else [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    fine = "fine_" * hundred
    for name, x, y in zip(files, np.split(images, len(files)), np.split(labels, len(files)), strict=True):
        flat = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        if binary:
            columns = [np.full(len(y), 19)] * hundred + [y, flat]
            (folder / f"{name}.bin").write_bytes(np.column_stack([c.astype("u1") for c in columns]).tobytes())
        else:
            batch = {b"data": flat, f"{fine}labels".encode(): list(y)}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    if binary:
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text(
            "\n".join(NAMES) + "\n\n"
        )
    else:
        meta = {f"{fine}label_names": [name.encode() for name in NAMES]}
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(meta, protocol))
    return folder


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def write_idx(folder, images, labels, suffix=".gz"):
    """The last quarter is the test split."""
    folder.mkdir(parents=True)
    cut = len(images) * 3 // 4
    for split, rows in (("train", slice(cut)), ("t10k", slice(cut, None))):
        for name, array in (("images-idx3", images[rows, ..., 0]), ("labels-idx1", labels[rows])):
            content = gzip.compress(idx_bytes(array), 1, mtime=0) if suffix else idx_bytes(array)
            (folder / f"{split}-{name}-ubyte{suffix}").write_bytes(content)
    return folder


def write_photos(folder, images, labels, suffixes=("png",), names=NAMES):
    for k, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        picture.save(folder / names[label] / f"{k}.{suffixes[k % len(suffixes)]}")
    return folder


def write_files(root, files):
    """`files` maps each path to its text, its bytes, or an array to save as a picture."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def encoded(image, kind="png"):
    Image.fromarray(image).save(content := io.BytesIO(), kind)
    return content.getvalue()


def write_parquet(path, images, names=NAMES, **columns):
    """As Hugging Face writes it, with the class names of `label` in the schema."""
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    cells = [{"bytes": x if isinstance(x, bytes) else encoded(x), "path": None} for x in images]
    table = pyarrow.table({"image": cells, **columns}, metadata=about)
    pyarrow.parquet.write_table(table, path, row_group_size=1000)
    return path


def write_svhn(path, images, labels, compress=False):
    from scipy.io import savemat

    arrays = {"X": np.moveaxis(images, 0, 3), "y": np.where(labels == 0, 10, labels).astype("u1")[:, None]}
    savemat(path, arrays, do_compression=compress)
    return path


def faces_table(images, labels, uses):
    """As FER2013 is: all the pixels of an image in one cell."""
    rows = zip(labels, images.reshape(len(images), -1).tolist(), uses, strict=True)
    return "emotion,pixels,Usage\n" + "".join(f"{k},{' '.join(map(str, x))},{use}\n" for k, x, use in rows)


def write_heic(folder, images):
    """Image k is of class k % 2, here and below."""
    import pillow_heif

    for k, image in enumerate(images):
        (folder / str(k % 2)).mkdir(parents=True, exist_ok=True)
        pillow_heif.from_pillow(Image.fromarray(image)).save(
            folder / f"{k % 2}/{k}.HEIC", quality=95, chroma=444
        )
    return folder


def write_bands(folder, images):
    import tifffile

    for k, image in enumerate(images):
        (folder / str(k % 2)).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{k % 2}/{k}.tif", image, photometric="minisblack", planarconfig="contig")
    return folder
