"""The networks that are timed, in words that Keras, PyTorch and cnn_raw each build from.

The five tutorial networks are written here apart from `cnn_raw.recipes`, and tests hold the two together.
"""

from typing import NamedTuple

CLASSES = 10


class Network(NamedTuple):
    """`layers` holds words such as conv:FILTERS:SIZE:STRIDE. One timing covers `batches` batches."""

    layers: str
    batch_size: int
    batches: int
    shape: tuple[int, int, int] = (32, 32, 3)
    padding: str = "same"
    conv_bias: bool = True
    learning_rate: float = 1e-3
    rate_decay: float = 0.0
    epsilon: float = 1e-7
    l2: float = 0.0  # on every filter and matrix but the last

    def build(self, makers: dict) -> list:
        """Calls makers[word](*numbers) for each word of `layers`."""
        words = (word.split(":") for word in self.layers.split())
        return [
            makers[kind](*(float(n) if "." in n else int(n) for n in numbers)) for kind, *numbers in words
        ]


def blocks(pattern: str, *widths: int) -> str:
    return " ".join(pattern.format(width) for width in widths) + " "


TUTORIALS = {
    "raw": Network(
        blocks("conv:{} padded_pool relu", 32, 64, 128) + "flatten dense:128 relu drop:0.3 norm dense:10",
        batch_size=128, batches=28, conv_bias=False, epsilon=1e-8,
    ),
    "leaky": Network(
        "conv:32 norm leaky drop:0.2 " + blocks("conv:{} norm leaky pool drop:0.2", 32, 64)
        + "flatten " + blocks("dense:{} norm relu", 512, 128) + "dense:10",
        batch_size=32, batches=28, l2=1e-4,
    ),
    "augmented": Network(
        "conv:32 relu conv:64 relu pool drop:0.25 " + blocks("conv:{} relu pool", 128, 128)
        + "drop:0.25 flatten dense:1024 relu drop:0.5 dense:10",
        batch_size=128, batches=8, padding="valid", learning_rate=1e-4, rate_decay=1e-6,
    ),
    "vgg": Network(
        blocks("conv:{0} relu norm conv:{0} relu norm pool drop:0.25", 32, 64)
        + "conv:128 relu norm pool drop:0.4 flatten dense:256 relu dense:10",
        batch_size=100, batches=9,
    ),
    "all_conv": Network(
        blocks("conv:{} relu norm", 128, 64, 50, 52, 64, 32, 27, 15, 10) + "average",
        batch_size=32, batches=12, shape=(28, 28, 1), padding="valid",
    ),
}  # fmt: skip

STAGE, HEAD = "conv:{} norm relu pool", "average dense:10"
OTHERS = {
    "other_widths": Network(blocks(STAGE, 24, 80, 160) + HEAD, 64, 16),
    "photos_64": Network(blocks(STAGE, 32, 64, 128, 128) + HEAD, 32, 10, (64, 64, 3)),
    "photos_96": Network(blocks(STAGE, 32, 64, 128, 128) + HEAD, 32, 5, (96, 96, 3)),
    "odd_size": Network(blocks(STAGE, 32, 64, 128) + HEAD, 50, 14, (37, 45, 3)),
    "five_and_strided": Network("conv:32:5 relu conv:64:3:2 relu conv:64:5:2 relu " + HEAD, 64, 14),
    "residual": Network(blocks(STAGE, 64) + "residual:64 pool residual:64 " + HEAD, 64, 10),
    "own_layer": Network(blocks("conv:{} gain relu pool", 32, 64, 128) + HEAD, 128, 10),
}
NETWORKS = TUTORIALS | OTHERS
