"""Images to classify: photos, folders and tables of them, pixel CSVs, arrays and Parquet files."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from cnn_raw.data.dataset import Shape
from cnn_raw.data.readers.files import users_files
from cnn_raw.data.readers.formats import STACKS, read_parts
from cnn_raw.data.readers.framing import Framing
from cnn_raw.data.readers.photos import is_photo
from cnn_raw.data.readers.reading import Photo, Reading
from cnn_raw.data.readers.shaping import shape_photos
from cnn_raw.errors import UserError


@dataclass(frozen=True)
class Inputs:
    """Images to classify, in the order given, as `read_inputs` returns them."""

    names: list[str]  # a photo's path, or file:N for the N-th image of a table or array, from 1
    images: np.ndarray  # uint8 [N, H, W, C]
    notes: list[str]  # what was done to the images on the way in
    ids: tuple[str, list[str]] | None  # a column's name and its cells, if every image has one


def read_inputs(
    paths: Sequence[Path | str], shape: Shape, framing: Framing | None = None, **settings: Any
) -> Inputs:
    """Reads images to classify, and no labels. It keeps the order of `paths`; img2 comes before img10."""
    reading = Reading((shape[0], shape[1]), channels=shape[2], framing=framing, labelled=False, **settings)
    files = [file for path in paths for file in files_at(Path(path).expanduser(), reading)]
    names, blocks = [], []
    for stacked, group in groupby(files, key=lambda file: file.lower().endswith(STACKS)):
        if stacked:
            for file in group:
                parts = [part.images for part in read_parts(Path(file), reading)]
                names += [f"{file}:{row + 1}" for row in range(sum(map(len, parts)))]
                blocks += parts
        else:
            photos = [Photo("test", "", file) for file in group]
            blocks += [part.images for part in shape_photos(photos.copy, len(photos), "the input", reading)]
            names += [photo.name for photo in photos]
    found = reading.found
    ids = (found.id_column, found.ids) if len(found.ids) == len(names) else None
    return Inputs(names, np.concatenate(blocks), found.notes, ids)


def files_at(path: Path, reading: Reading) -> list[str]:
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        raise UserError(f"there is no file or folder {str(path)!r}; check the path")
    if photos := [file for file in users_files(path) if is_photo(file, reading)]:
        return photos
    raise UserError(f"{path} holds no photos; give a folder of them, or name a table or an array itself")
