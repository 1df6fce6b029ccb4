"""From a name or a path to a `Dataset`."""

import difflib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cnn_raw.data.dataset import SPLITS, Dataset, Shape, Split
from cnn_raw.data.readers.cache import Decoded, data_home, decoded
from cnn_raw.data.readers.formats import files_of, read_parts
from cnn_raw.data.readers.labels import renumber, training_classes
from cnn_raw.data.readers.named import DIGITS, NAMED, Named, fetch, is_present
from cnn_raw.data.readers.reading import Damaged, Reading, some
from cnn_raw.data.readers.shaping import BLANK
from cnn_raw.errors import UserError


def load_dataset(
    source: str | Path,
    *,
    image_size: int | tuple[int, int] | None = None,
    like: tuple[Shape, tuple[str, ...]] | None = None,
    choose: Callable[[Dataset], Dataset] | None = None,
    **settings: Any,
) -> Dataset:
    """Reads cifar10, cifar100, mnist, fashion_mnist, digits, or a path. Write ./mnist for a folder so named.

    `image_size` is a side or (height, width). `settings` are `skip_bad`, `keep_proportions`, `label_column`
    and `layout`, as in a recipe. `like` is a trained run's input shape and class names: the images are
    brought to that shape, the labels are matched by name, and the training split may be empty. `choose`
    picks a part of the data by its labels, and only that part is decoded.
    """
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    reading = Reading(size and (size[0], size[1]), **settings)
    if like:
        reading = Reading((like[0][0], like[0][1]), channels=like[0][2], classes=tuple(like[1]), **settings)
    if choose is None or (is_named(source) and not reading.size):  # which has nothing costly to decode
        whole = as_dataset(source, read(source, reading), reading)
        return choose(whole) if choose else whole
    outline = read(source, replace(reading, only=frozenset()))
    chosen = choose(as_dataset(source, outline, reading))
    return with_pixels(chosen, outline, source, reading) if chosen.shape == BLANK else chosen


def with_pixels(chosen: Dataset, outline: Decoded, source: str | Path, reading: Reading) -> Dataset:
    """Decodes the images for which `chosen` holds blanks."""
    splits = {name: split for name in SPLITS if (split := getattr(chosen, name))}
    rows = np.unique(np.concatenate([split.rows for split in splits.values()]))
    positions = np.delete(np.arange(len(outline.images) + len(outline.found.skipped)), outline.found.skipped)
    part = read(source, replace(reading, only=frozenset(positions[rows].tolist())))
    before = np.take(outline.class_names, outline.images.labels[rows])
    if not np.array_equal(np.take(part.class_names, part.images.labels), before):
        raise UserError(f"{source} changed while it was read; try again")
    real: dict[str, Any] = {"notes": tuple(dict.fromkeys((*chosen.notes, *part.found.notes)))}
    real |= {n: Split(part.images.pixels, s.labels, np.searchsorted(rows, s.rows)) for n, s in splits.items()}
    return replace(
        chosen, **real, pixel_range=part.found.pixel_range, resized_photos=part.found.resized_photos
    )


def as_dataset(source: str | Path, stored: Decoded, reading: Reading) -> Dataset:
    """Parts the splits, and numbers the classes."""
    images, splits, names, found = stored
    named = NAMED.get(source) if isinstance(source, str) else None
    if named and named.class_names:
        found.listed, words = named.class_names, {str(k): name for k, name in enumerate(named.class_names)}
        names = tuple(words.get(name, name) for name in names)
    train, val, test = (images.subset(np.flatnonzero(splits == k)) for k in range(len(SPLITS)))
    own = " and ".join(name for name, split in (("validation", val), ("test", test)) if split)
    layout = found.layout + (f"; it has its own {own} images" if own else "")
    facts = tuple(found.notes), layout, found.pixel_range, found.resized_photos
    dataset = Dataset(str(source), train, val, test, names, bool(named and named.mirror_safe), *facts)
    if reading.classes:
        return renumber(dataset, reading.classes, "the run")
    classes = training_classes(dataset)
    if len(classes) < 2:
        has = f"only the class {some(classes)}" if classes else "no training images"
        raise UserError(f"{source} has {has}; training needs images of two classes or more")
    return renumber(dataset, found.listed or classes, "its training split")


def is_named(source: str | Path) -> bool:
    return source in (*NAMED, "digits")


def needs_download(source: str) -> bool:
    return source in NAMED and not is_present(NAMED[source], data_home())


def read(source: str | Path, reading: Reading) -> Decoded:
    if isinstance(source, str) and source in NAMED:
        return read_named(NAMED[source], reading)
    path, names = DIGITS if source == "digits" else Path(source).expanduser(), [*NAMED, "digits"]
    if not source or not path.exists():
        close = difflib.get_close_matches(str(source).lower(), names, 1)
        remedy = f"did you mean {close[0]}?" if close else f"give a path or one of {', '.join(names)}"
        raise UserError(f"there is no data set, file or folder {str(source)!r}; {remedy}")
    return read_path(path, reading)


def read_path(path: Path, reading: Reading) -> Decoded:
    reading = replace(reading)  # with no findings yet
    return decoded(path, files_of(path.absolute(), reading), reading, partial(read_parts, path, reading))


def read_named(named: Named, reading: Reading) -> Decoded:
    """Uses the files that are there, and fetches those that are missing or damaged."""
    home = data_home()
    if not is_present(named, home):
        fetch(named, home)
    try:
        return read_path(home / named.folder, reading)
    except Damaged as damage:
        try:
            fetch(named, home)
        except UserError as failure:
            raise UserError(f"{damage}. Then {failure}") from failure
        return read_path(home / named.folder, reading)
