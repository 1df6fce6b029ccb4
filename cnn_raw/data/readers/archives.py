"""Unpacks tar and zip archives: plain files only, and only inside the target folder."""

import shutil
import stat
import tarfile
import zipfile
from pathlib import Path, PureWindowsPath
from typing import IO

from cnn_raw.data.limits import MAX_IMAGES, MAX_UNPACKED_BYTES, require_at_most
from cnn_raw.data.readers.reading import decoding
from cnn_raw.errors import UserError

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


def unpack(archive: Path, folder: Path) -> None:
    """`folder` is a temporary one, so that a refusal half way leaves nothing behind."""
    files = size = 0

    def write(name: str, length: int, content: IO[bytes] | None) -> None:
        nonlocal files, size
        member = PureWindowsPath(name)  # which reads both kinds of slash, and drives
        if content is None or member.anchor or ".." in member.parts:
            raise UserError(
                f"{archive} holds {name!r}, a link or a path that leads outside the archive; "
                f"it was not unpacked. Use an archive of plain files"
            )
        files, size = files + 1, size + length
        require_at_most(files, MAX_IMAGES, f"files in {archive}")
        require_at_most(size, MAX_UNPACKED_BYTES, f"unpacked bytes in {archive}")
        require_at_most(
            length, shutil.disk_usage(folder).free, f"bytes to unpack in {folder}", "free some space"
        )
        target = folder.joinpath(*member.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with content, target.open("wb") as file:
            shutil.copyfileobj(content, file, 2**20)

    # zipfile raises RuntimeError for a password, and its subclass for an unknown compression.
    with decoding(archive, ValueError, OverflowError, RuntimeError):
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                for info in zipped.infolist():
                    if not info.filename.endswith(("/", "\\")):
                        link = stat.S_ISLNK(info.external_attr >> 16)
                        write(info.filename, info.file_size, None if link else zipped.open(info))
        else:
            with tarfile.open(archive) as tar:
                for item in tar:
                    if not item.isdir():
                        write(item.name, item.size, tar.extractfile(item) if item.isfile() else None)
                # tarfile takes a garbled header for the end. Reading on also checks gzip's checksum.
                while rest := tar.fileobj.read(2**20):
                    if rest.strip(b"\0"):
                        raise tarfile.ReadError("a member's header is garbled")
