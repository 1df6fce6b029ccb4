"""ResNets (He and others, 2015), with their wide and grouped (ResNeXt) forms, as timm lays them out."""

from cnn_raw import nn
from cnn_raw.pretrained.weights import Weights

NAMES = r"resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d"
HEAD = "fc"


def conv(weights: Weights, name: str, norm: str, stride: int = 1, groups: int = 1) -> list[nn.Layer]:
    """A convolution and its batch norm. Under a stride, PyTorch's padding is not "SAME"."""
    padding = weights.shape(name)[-1] // 2 if stride > 1 else "SAME"
    return [
        weights.conv(name, stride=stride, padding=padding, groups=groups, bias=False),
        weights.batch_norm(norm, momentum=0.9, epsilon=1e-5),
    ]


def block(weights: Weights, at: str, stride: int) -> nn.Layer:
    """Two 3x3 convolutions, or a bottleneck of 1x1, 3x3 and 1x1. The first 3x3 takes the stride."""
    if weights.has(f"{at}.conv3"):
        channels, channels_in_a_group = weights.shape(f"{at}.conv2")[:2]
        branch = [
            *conv(weights, f"{at}.conv1", f"{at}.bn1"), nn.ReLU(),
            *conv(weights, f"{at}.conv2", f"{at}.bn2", stride, channels // channels_in_a_group), nn.ReLU(),
            *conv(weights, f"{at}.conv3", f"{at}.bn3"),
        ]  # fmt: skip
    else:
        branch = [
            *conv(weights, f"{at}.conv1", f"{at}.bn1", stride), nn.ReLU(),
            *conv(weights, f"{at}.conv2", f"{at}.bn2"),
        ]  # fmt: skip
    if not weights.has(f"{at}.downsample.0"):
        return nn.Residual(*branch)
    shortcut = conv(weights, f"{at}.downsample.0", f"{at}.downsample.1", stride)
    return nn.Residual(*branch, shortcut=nn.Sequential(*shortcut))


def body(weights: Weights) -> list[nn.Layer]:
    """The stem, four stages and the pool: from images to features."""
    stem = *conv(weights, "conv1", "bn1", 2), nn.ReLU(), nn.MaxPool(3, stride=2, padding=1)
    stages = []
    for stage in (1, 2, 3, 4):
        layers: list[nn.Layer] = []
        for k, at in enumerate(weights.blocks(f"layer{stage}")):
            layers += [block(weights, at, stride=2 if stage > 1 and k == 0 else 1), nn.ReLU()]
        stages.append(nn.Sequential(*layers))
    return [nn.Sequential(*stem), *stages, nn.GlobalAvgPool()]
