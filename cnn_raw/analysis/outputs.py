"""Tells the figures and pages that this package drew from a user's files of the same name."""

from pathlib import Path

from cnn_raw.errors import UserError

MARK = "drawn by cnn_raw"  # near the start of each


def make_room(*paths: Path) -> None:
    """Makes the files' folders, and refuses to go on if one of the files is a user's."""
    for path in paths:
        if path.exists():
            with path.open("rb") as file:
                start = file.read(1024)
            if start and MARK.encode() not in start:
                raise UserError(f"{path} is not one of cnn_raw's figures. Move it, or choose another --out")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
