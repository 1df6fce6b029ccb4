"""From a name or a path to a `Dataset`."""

import difflib
from dataclasses import replace
from pathlib import Path

from cnn_raw.data.cache import data_home, decoded
from cnn_raw.data.dataset import Dataset, Shape
from cnn_raw.data.download import fetch, is_present
from cnn_raw.data.formats import read_parts
from cnn_raw.data.labels import renumber, training_classes
from cnn_raw.data.limits import MAX_SIDE
from cnn_raw.data.named import DIGITS, NAMED, Named
from cnn_raw.data.reading import Damaged, Reading, some
from cnn_raw.errors import UserError


def load_dataset(
    source: str | Path,
    *,
    image_size: int | tuple[int, int] | None = None,
    skip_bad: bool = False,
    keep_proportions: bool = False,
    like: tuple[Shape, tuple[str, ...]] | None = None,
) -> Dataset:
    """Reads cifar10, cifar100, mnist, fashion_mnist, digits, or a path. Write ./mnist for a folder so named.

    `image_size` is a side or (height, width). `skip_bad` leaves out image files that cannot be read.
    `like` is a trained run's input shape and class names: the images are brought to that shape, the labels
    are matched by name, and the training split may be empty.
    """
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    if size is not None and not 1 <= min(size) <= max(size) <= MAX_SIDE:
        raise UserError(f"image_size is {image_size}; give 1 to {MAX_SIDE} pixels a side")
    reading = Reading(size and (size[0], size[1]), None, skip_bad)
    if like:
        height, width, channels = like[0]
        reading = Reading((height, width), channels, skip_bad)
    reading.keep_proportions = keep_proportions
    if isinstance(source, str) and source in NAMED:
        dataset, listed = read_named(NAMED[source], reading)
    else:
        dataset, listed = decoded(locate(source), reading, read_parts)
    dataset = replace(dataset, name=str(source))
    if like:
        return renumber(dataset, like[1], "the run")
    classes = training_classes(dataset)
    if len(classes) < 2:
        found = f"only the class {some(classes)}" if classes else "no training images"
        raise UserError(f"{source} has {found}; training needs images of two classes or more")
    return renumber(dataset, listed or classes, "its training split")


def needs_download(source: str) -> bool:
    return source in NAMED and not is_present(NAMED[source], data_home())


def locate(source: str | Path) -> Path:
    if source == "digits":
        return DIGITS
    path, names = Path(source).expanduser(), [*NAMED, "digits"]
    if not source or not path.exists():
        close = difflib.get_close_matches(str(source).lower(), names, 1)
        remedy = f"did you mean {close[0]}?" if close else f"give a path or one of {', '.join(names)}"
        raise UserError(f"there is no data set, file or folder {str(source)!r}; {remedy}")
    return path


def read_named(named: Named, reading: Reading) -> tuple[Dataset, tuple[str, ...]]:
    """Uses the files that are there, and fetches those that are missing or damaged."""
    home = data_home()
    if not is_present(named, home):
        fetch(named, home)
    try:
        dataset, listed = decoded(home / named.folder, reading, read_parts)
    except Damaged as damage:
        try:
            fetch(named, home)
        except UserError as failure:
            raise UserError(f"{damage}. Then {failure}") from failure
        dataset, listed = decoded(home / named.folder, reading, read_parts)
    names = {str(number): name for number, name in enumerate(named.class_names)}
    found = tuple(names.get(name, name) for name in dataset.class_names)
    return replace(dataset, class_names=found, mirror_safe=named.mirror_safe), named.class_names or listed
