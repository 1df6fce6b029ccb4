"""How much the readers accept. Past a limit they refuse at once, before time or memory is spent."""

import math
from collections.abc import Sequence

from cnn_raw.errors import UserError

MAX_SIDE = 2048  # of the images that a network is given
MAX_CHANNELS = 64
MAX_PHOTO_PIXELS = 128_000_000  # of one photo before it is resized
MAX_IMAGES = 20_000_000
MAX_CLASSES = 30_000
MAX_UNPACKED_BYTES = 256 * 2**30  # of one archive or compressed array
MAX_WHOLE_BYTES = 2**30  # of a part that cannot be streamed: a pickle, a .mat, labels, a Fortran-order array
MAX_LINE_CHARACTERS = 2**24  # of a CSV
MAX_LISTED = 2_000_000  # lines in a table of files, which is held in memory
MAX_ROW_GROUP_BYTES = 2**32  # of a Parquet file

BLOCK_VALUES = 2**21  # how many values are in memory at a time


def require_at_most(amount: int, limit: int, what: str, remedy: str = "use a part of the data") -> None:
    if amount > limit:
        raise UserError(f"{amount:,} {what} is past the limit of {limit:,}; {remedy}")


def require_images(count: int, shape: Sequence[int], where: object) -> None:
    """Checks what a header promises: `count` images of [H, W, C]."""
    if count < 1 or min(shape) < 1:
        raise UserError(f"{where} holds no images; give data with at least one")
    require_at_most(count, MAX_IMAGES, f"images in {where}")
    require_at_most(max(shape[:2]), MAX_SIDE, f"pixels a side in {where}", "use smaller images")
    require_at_most(shape[2], MAX_CHANNELS, f"channels in {where}", "save the images as [N, H, W, C]")
    require_at_most(count * math.prod(shape), MAX_UNPACKED_BYTES, f"bytes of pixels in {where}")


def block_rows(shape: Sequence[int]) -> int:
    """How many items of this shape make one block."""
    return max(1, BLOCK_VALUES // max(1, math.prod(shape)))
