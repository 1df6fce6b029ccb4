"""ConvNeXts (Liu and others, 2022), as timm lays them out."""

from cnn_raw import nn
from cnn_raw.pretrained.weights import Weights

NAMES = r"convnext_(atto|femto|pico|nano|tiny|small|base|large|xlarge)"
HEAD = "head.fc"
EPSILON = 1e-6


def shrink(weights: Weights, name: str) -> nn.Layer:
    """A convolution over patches that do not overlap. Pixels left over at the edge are dropped."""
    return weights.conv(name, stride=weights.shape(name)[-1], padding="VALID")


def block(weights: Weights, at: str) -> nn.Layer:
    """A 7x7 filter for each channel mixes the pixels, and two 1x1 convolutions then mix the channels."""
    return nn.Residual(
        weights.depthwise(f"{at}.conv_dw"),
        weights.layer_norm(f"{at}.norm", EPSILON),
        weights.conv(f"{at}.mlp.fc1"),
        nn.GELU(),
        weights.conv(f"{at}.mlp.fc2"),
        nn.LayerScale(weights.take(f"{at}.gamma")),
    )


def body(weights: Weights) -> list[nn.Layer]:
    """The stem, four stages and the pool: from images to features."""
    stem = nn.Sequential(shrink(weights, "stem.0"), weights.layer_norm("stem.1", EPSILON))
    stages = []
    for stage in range(4):
        at = f"stages.{stage}.downsample"
        halve = [weights.layer_norm(f"{at}.0", EPSILON), shrink(weights, f"{at}.1")] if stage else []
        blocks = [block(weights, at) for at in weights.blocks(f"stages.{stage}.blocks")]
        stages.append(nn.Sequential(*halve, *blocks))
    return [stem, *stages, nn.Sequential(nn.GlobalAvgPool(), weights.layer_norm("head.norm", EPSILON))]
