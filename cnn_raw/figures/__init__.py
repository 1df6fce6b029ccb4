"""All drawing. It takes plain numbers and pictures, and knows nothing of TensorFlow or of runs.

Each figure and page carries MARK, by which it is told from a user's file of the same name.
"""

from pathlib import Path

from cnn_raw.errors import UserError

MARK = "drawn by cnn_raw"


def is_figure(path: Path) -> bool:
    """Whether this package drew the file. A PDF has its metadata near the end, and the rest at the start."""
    with path.open("rb") as file:
        if path.suffix.lower() != ".pdf":
            return MARK.encode() in file.read(1024)
        file.seek(max(path.stat().st_size - 2**16, 0))
        return f"/Creator ({MARK})".encode() in file.read()


def make_room(*paths: Path) -> None:
    """Makes the files' folders, and refuses to go on if one of the files is a user's."""
    for path in paths:
        if path.exists() and path.stat().st_size and not is_figure(path):
            raise UserError(f"{path} is not one of cnn_raw's figures. Move it, or choose another --out")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
