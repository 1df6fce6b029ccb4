"""A folder of photos with one subfolder a class, optionally under train/, val/ and test/."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cnn_raw.data.dataset import Shape
from cnn_raw.data.limits import block_rows, require_images
from cnn_raw.data.photos import complaint, header, on_all_cores, read_photo
from cnn_raw.data.readers.class_folders import labelled_photos
from cnn_raw.data.reading import Part, Reading
from cnn_raw.errors import UserError

LARGEST_KEPT = 128  # images of one size keep it, up to this side
DEFAULT_SIDE = 64


def read_image_folder(root: Path, reading: Reading) -> Iterator[Part]:
    photos = labelled_photos(root, reading)
    shape = choose_shape([path for split, _, path in photos if split == photos[0][0]], reading)
    require_images(len(photos), shape, root)
    bad, brightest = [], 0
    with tqdm(desc="Decoding", total=len(photos), unit=" images", leave=False, disable=None, delay=1) as bar:
        for split, members in groupby(photos, key=lambda photo: photo[0]):
            _, names, paths = zip(*members, strict=True)
            about = zip(names, paths, strict=True)
            for results in on_all_cores(
                partial(read_photo, shape=shape, crop=reading.keep_proportions),
                paths,
                min(1024, block_rows(shape)),
            ):
                images, labels = [], []
                for result, (name, path) in zip(results, about, strict=False):
                    if isinstance(result, Exception):
                        bad.append(complaint(path, result))
                    else:
                        images.append(result)
                        labels.append(name)
                bar.update(len(results))
                if images:
                    brightest = max(brightest, int((block := np.stack(images)).max()))
                    yield Part(split, block, np.array(labels))
    if brightest < 32:
        reading.note(f"the brightest pixel is {brightest} of 255; scale 16-bit images to their full range")
    if bad:
        listing = f"{len(bad):,} of {len(photos):,} images cannot be read: {', '.join(bad)}"
        if not reading.skip_bad:
            raise UserError(f"{listing}. Remove them, or pass --skip_bad")
        reading.note(f"{listing}. They were skipped")


def choose_shape(paths: list[str], reading: Reading) -> Shape:
    """Small images of one size keep it. Others get at most 64 pixels a side. Grey only if all are grey."""
    if reading.size and reading.channels:
        return (*reading.size, reading.channels)
    shapes = headers(paths[:: 1 + len(paths) // 512])
    if all(channels == 1 for _, _, channels in shapes):
        shapes = headers(paths)
    sizes = np.array(shapes or [(DEFAULT_SIDE, DEFAULT_SIDE, 3)])
    size, channels = reading.size, int(sizes[:, 2].max())
    if size is None:
        usual = np.median(sizes[:, :2], 0)
        if np.mean((sizes[:, :2] == usual).all(1)) < 0.9:
            usual[:] = min(usual.max(), DEFAULT_SIDE)
        elif usual.max() > LARGEST_KEPT:
            usual *= DEFAULT_SIDE / usual.max()
        size = max(1, round(usual[0])), max(1, round(usual[1]))
        if (sizes[:, :2] != size).any():
            reading.note(f"images were resized to {size[0]}x{size[1]}; --image_size chooses another size")
    return (*size, channels)


def headers(paths: list[str]) -> list[Shape]:
    return [
        shape for block in on_all_cores(header, paths, 1024) for shape in block if isinstance(shape, tuple)
    ]
