"""Fetches a named data set: each source in turn, checked against its SHA-256."""

import logging
import sys
import tempfile
from pathlib import Path

from cnn_raw.data.archives import unpack
from cnn_raw.data.cache import scratch_folder
from cnn_raw.data.named import Named
from cnn_raw.errors import UserError

TIMEOUT_SECONDS = 20.0  # of silence, not of the whole download


def is_present(named: Named, home: Path) -> bool:
    return all((home / named.folder / file).is_file() for file in named.unpacked or named.downloads)


def fetch(named: Named, home: Path) -> None:
    """Fills `home / named.folder`. A file appears there whole or not at all."""
    folder = home / named.folder
    folder.mkdir(parents=True, exist_ok=True)
    for file in named.downloads:
        download(named, file, home if named.unpacked else folder)
        if named.unpacked:
            with tempfile.TemporaryDirectory(".part", dir=scratch_folder() or home) as private:
                unpack(home / file, Path(private))
                for name in named.unpacked:
                    Path(private, named.folder, name).replace(folder / name)


def download(named: Named, file: str, folder: Path) -> None:
    """pooch keeps a good copy, and replaces a bad one only when a good one has arrived."""
    import pooch
    import requests

    pooch.get_logger().setLevel(logging.WARNING)
    failures = []
    for source in named.sources:

        def announce_and_get(url: str, target: str, _: object) -> None:
            print(f"Downloading {url}", file=sys.stderr)
            get = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=2**16, timeout=TIMEOUT_SECONDS)
            get(url, target, None)

        try:
            pooch.retrieve(source + file, named.downloads[file], file, folder, downloader=announce_and_get)
            return
        except (requests.RequestException, ValueError) as error:
            failures.append(f"{source}{file} ({cause(error)})")
    wanted = file if named.unpacked else ", ".join(named.downloads)
    raise UserError(
        f"could not download {file}. Tried {'; '.join(failures)}. "
        f"Put a copy of {wanted} in {folder}, or use --data digits, which works offline"
    )


def cause(error: Exception) -> str:
    from requests import exceptions

    if isinstance(error, exceptions.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, exceptions.SSLError):
        return "its certificate could not be verified"
    if isinstance(error, exceptions.Timeout) or "timed out" in str(error):  # mid-body, the type is another
        return "timed out"
    if isinstance(error, exceptions.ConnectionError):
        return "no connection"
    return "broke off" if isinstance(error, exceptions.RequestException) else "wrong checksum"
