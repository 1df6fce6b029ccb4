"""The data sets that have a name, and where they come from."""

from dataclasses import dataclass
from pathlib import Path

DIGITS = Path(__file__).parent / "digits" / "digits.npz"
KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
TORONTO = "https://www.cs.toronto.edu/~kriz/"
GARMENTS = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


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
        class_names=GARMENTS,
        mirror_safe=True,
    ),
}
