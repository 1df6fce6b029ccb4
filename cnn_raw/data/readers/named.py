"""The data sets that have a name, and their download: each source in turn, checked against its SHA-256."""

import logging
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cnn_raw.data.readers.archives import unpack
from cnn_raw.data.readers.cache import scratch_folder
from cnn_raw.errors import UserError

DIGITS = Path(__file__).parents[1] / "digits" / "digits.npz"
TIMEOUT_SECONDS = 20.0  # of silence, not of the whole download
KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
TORONTO = "https://www.cs.toronto.edu/~kriz/"
GARMENTS = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


@dataclass(frozen=True)
class Named:
    folder: str  # under the data folder
    sources: tuple[str, ...]  # tried in order
    downloads: dict[str, str]  # file -> SHA-256
    unpacked: tuple[str, ...] = ()  # the files of `folder`, where the download is an archive of it
    class_names: tuple[str, ...] = ()  # where the files hold only numbers
    mirror_safe: bool = False


NAMED = {
    "cifar10": Named(
        "cifar-10-batches-py",
        (KERAS, TORONTO),
        {"cifar-10-python.tar.gz": "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"},
        unpacked=("batches.meta", *(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
        mirror_safe=True,
    ),
    "cifar100": Named(
        "cifar-100-python",
        (KERAS, TORONTO),
        {"cifar-100-python.tar.gz": "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"},
        unpacked=("meta", "train", "test"),
        mirror_safe=True,
    ),
    "mnist": Named(
        "mnist",
        (
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ),
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion_mnist": Named(
        "fashion_mnist",
        (KERAS, "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"),
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
        class_names=tuple(GARMENTS.split(",")),
        mirror_safe=True,
    ),
}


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
