"""Parquet files as Hugging Face keeps images: a column of encoded pictures, and one of labels."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cnn_raw.data.dataset import SPLITS
from cnn_raw.data.limits import MAX_IMAGES, MAX_ROW_GROUP_BYTES, require_at_most
from cnn_raw.data.readers import labels
from cnn_raw.data.readers.files import splits_of_files
from cnn_raw.data.readers.reading import Part, Photo, Reading, decoding, optional, some
from cnn_raw.data.readers.shaping import shape_photos
from cnn_raw.errors import UserError


def read_parquet(source: Path, paths: list[Path], reading: Reading) -> Iterator[Part]:
    splits = splits_of_files(paths)
    if source.is_file() or not any(splits.values()):
        splits = dict.fromkeys(paths, "train")
    if unused := [path.name for path in paths if not splits[path]]:
        reading.note(f"left out, as they are in no split: {some(unused)}")
    shards = [Shard(path, split, reading) for path, split in splits.items() if split]

    def photos() -> Iterator[Photo]:
        return (photo for split in SPLITS for shard in shards for photo in shard.photos(split))

    count = sum(len(shard.splits) - shard.splits.count("") for shard in shards)
    if not count:
        raise UserError(f"{source} holds no labelled images; give it to predict, or give the training files")
    return shape_photos(photos, count, source, reading)


class Shard:
    """One file. Its labels are read at once, and its pictures a few at a time."""

    def __init__(self, path: Path, split: str, reading: Reading) -> None:
        self.path = path
        with self.opened() as file:
            require_at_most(count := file.metadata.num_rows, MAX_IMAGES, f"rows in {path}")
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                require_at_most(group.total_byte_size, MAX_ROW_GROUP_BYTES, f"bytes in a row group of {path}")
            kinds = {field.name: str(field.type) for field in file.schema_arrow}
            pictures = [
                name for name, kind in kinds.items() if re.search(r"binary$|[< ]bytes: \w*binary", kind)
            ]
            if not pictures:
                raise UserError(f"{path} has no column of encoded images, only {some(list(kinds))}")
            self.column = "image" if "image" in pictures else pictures[0]
            plain = [
                name for name, kind in kinds.items() if not re.search("binary|list|struct|time|date", kind)
            ]
            columns = {name: text_of(file, name, count) for name in plain if reading.labelled}
        self.splits, self.labels = [split] * count, [""] * count
        if heading := labels.split_column(columns):
            self.splits = labels.splits_in(heading, columns.pop(heading), self.place)
        if reading.labelled:
            heading = labels.label_column(columns, reading, path)
            self.labels = labels.classes_in(columns.get(heading or "", self.labels), self.place, self.splits)
            self.splits = [name and split for name, split in zip(self.labels, self.splits, strict=True)]
            if "" in self.labels:
                reading.note(f"the test images of {path.name} that have no label were left out")
            else:
                reading.found.layout = f"Parquet, with images in {self.column!r} and labels in {heading!r}"

    @contextmanager
    def opened(self) -> Iterator[Any]:
        arrow, parquet = (optional(m, "parquet", "Parquet files") for m in ("pyarrow", "pyarrow.parquet"))
        with decoding(self.path, arrow.ArrowException, ValueError), self.path.open("rb") as file:
            yield parquet.ParquetFile(file, buffer_size=2**20)

    def place(self, row: int) -> str:
        return f"{self.path}, row {row + 1}"

    def photos(self, split: str) -> Iterator[Photo]:
        if split in self.splits:
            with self.opened() as file:
                batches = file.iter_batches(64, columns=[self.column])
                cells = (cell for batch in batches for cell in batch[self.column].to_pylist())
                for row, (cell, its_split) in enumerate(zip(cells, self.splits, strict=True)):
                    if its_split == split:
                        content = cell["bytes"] if isinstance(cell, dict) else cell
                        yield Photo(split, self.labels[row], self.place(row), content or b"")


def text_of(file: Any, column: str, count: int) -> list[str]:
    """A column's cells. Hugging Face lists the names of class numbers, and writes a withheld one as -1."""
    names: dict[object, str] = {None: ""}
    with suppress(LookupError, TypeError, ValueError):
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        names |= {-1: "", **dict(enumerate(map(str, features[column]["names"])))}
    cells = file.read([column])[0].to_pylist()
    return [names.get(cell, str(cell)) for _, cell in zip(range(count), cells, strict=True)]
