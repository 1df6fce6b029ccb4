"""Images to classify: photos, folders of them, pixel CSVs and arrays."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from cnn_raw.data.dataset import Shape
from cnn_raw.data.formats import ARRAYS, TABLES, read_parts
from cnn_raw.data.framing import Framing
from cnn_raw.data.limits import require_images
from cnn_raw.data.photos import complaint, on_all_cores
from cnn_raw.data.readers.class_folders import find_photos
from cnn_raw.data.reading import Reading
from cnn_raw.errors import UserError


@dataclass(frozen=True)
class Inputs:
    names: list[str]  # a photo's path, or file:N for the N-th image of a table or array, from 1
    images: np.ndarray  # uint8 [N, H, W, C]
    notes: list[str]  # what was done to the images on the way in


def read_inputs(
    paths: Sequence[Path | str], shape: Shape, framing: Framing | None = None, keep_proportions: bool = False
) -> Inputs:
    """Keeps the order of `paths`; within a folder, img2 comes before img10. Labels are not read."""
    height, width, channels = shape
    shape, reading = (height, width, channels), Reading((height, width), channels, labelled=False)
    reading.keep_proportions = keep_proportions
    files = [file for path in paths for file in files_at(Path(path).expanduser(), reading)]
    require_images(len(files), shape, "the input")
    names, blocks, bad, changes = [], [], [], Counter[tuple[str, ...]]()
    for stacked, group in groupby(files, key=lambda file: file.lower().endswith(TABLES + ARRAYS)):
        if stacked:
            for file in group:
                parts = [part.images for part in read_parts(Path(file), reading)]
                names += [f"{file}:{row + 1}" for row in range(sum(map(len, parts)))]
                blocks += parts
            continue
        photos = list(group)
        read = partial((framing or Framing()).read, shape=shape, crop=keep_proportions)
        results = (result for block in on_all_cores(read, photos, 1024) for result in block)
        for path, result in zip(photos, results, strict=True):
            if isinstance(result, Exception):
                bad.append(complaint(path, result))
            else:
                blocks.append(result[0][None])
                changes[result[1]] += 1
        names += photos
    if bad:
        raise UserError(f"cannot read {', '.join(bad)}. Give photos, folders of them, a pixel CSV or an .npz")
    for done, count in changes.items():
        if done:
            reading.note(f"{count:,} of {len(names):,} images {', '.join(done)} to match the training data")
    return Inputs(names, np.concatenate(blocks), reading.notes)


def files_at(path: Path, reading: Reading) -> list[str]:
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        raise UserError(f"there is no file or folder {str(path)!r}; check the path")
    if photos := find_photos(path, reading):
        return photos
    raise UserError(f"{path} holds no photos; give a folder of them, or name a pixel CSV or an .npz itself")
