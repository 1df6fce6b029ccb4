"""From a model's name to a network, and the record that lets a stored run do without the files."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np

from cnn_raw import data, nn
from cnn_raw.errors import UserError
from cnn_raw.pretrained import convnext, files, resnet
from cnn_raw.pretrained.weights import Weights, shapes_of

FAMILIES = (resnet, convnext)
SUPPORTED = f"Choose a plain ResNet, ResNeXt or ConvNeXt of timm's, such as {files.EXAMPLE}"
# Those of timm's `model_args` that show in the tensors' shapes, or that matter only in training.
HARMLESS_ARGUMENTS = {
    "base_width", "cardinality", "channels", "conv_mlp", "depths", "dims", "drop_path_rate", "drop_rate",
    "in_chans", "kernel_sizes", "layers", "num_classes", "patch_size",
}  # fmt: skip
# What earlier builds noted, and where this one notes its own.
RECORDING: ContextVar[tuple[dict[str, Any], dict[str, Any]] | None] = ContextVar("recording", default=None)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All of a published network but the values of its weights, in types that JSON keeps."""

    name: str  # timm's, such as "resnet18"
    image_size: list[int]
    crop_share: float
    mean: list[float]
    deviation: list[float]
    shapes: dict[str, str]


class Network(nn.Sequential):
    """A published network. Its seven `layers` are the stem, four stages, the pool and a dense head."""

    def __init__(self, *layers: nn.Layer, architecture: Architecture) -> None:
        super().__init__(*layers)
        self.architecture = architecture

    @property
    def image_size(self) -> tuple[int, ...]:
        """The height and width that it was trained at. It takes others too."""
        return tuple(self.architecture.image_size)

    @property
    def crop_share(self) -> float:
        """The central share of a photo's shorter side that its published accuracy was measured on."""
        return self.architecture.crop_share

    @property
    def mean(self) -> list[float]:
        """What is subtracted from each channel of pixels in 0..255."""
        return list(self.architecture.mean)

    @property
    def deviation(self) -> list[float]:
        """What each channel is then divided by."""
        return list(self.architecture.deviation)

    @property
    def normalizer(self) -> data.Normalizer:
        """From pixels to the network's input. It spreads a grey image over the three colours."""
        return data.Standard(self.mean, self.deviation)


def load(name: str | os.PathLike[str], classes: int | None = None) -> Network:
    """The network of a timm model on the Hugging Face hub, or in a local folder. It is not yet built.

    With `classes`, a new head takes the place of the published one.
    """
    name = os.fspath(name)
    noted, notes = RECORDING.get() or ({}, {})
    # A folder that a recipe finds beside its own file has another path in a stored run's copy of the recipe.
    alike = [key for key in noted if PurePath(key).name == PurePath(name).name]
    if name in noted or len(alike) == 1:
        architecture, tensors = Architecture(**noted[name if name in noted else alike[0]]), None
    else:
        architecture, tensors = read(name)
    layers = make_layers(name, architecture, Weights(architecture.shapes, tensors), classes)
    if tensors is not None:
        notes[name] = dataclasses.asdict(architecture)
    return Network(*layers, architecture=architecture)


@contextlib.contextmanager
def recording(known: dict[str, Any]) -> Iterator[None]:
    """Within it, `load` notes each architecture in `known`, under its name and in types that JSON keeps.

    For a name that `known` held on entry, `load` touches no file, and gives placeholder weights for a
    checkpoint to fill. So a network that is to keep its published weights needs an empty `known`.
    """
    token = RECORDING.set((dict(known), known))
    try:
        yield
    finally:
        RECORDING.reset(token)


def read(name: str) -> tuple[Architecture, dict[str, np.ndarray]]:
    """A network that we cannot build is refused by its config, before the weights are downloaded."""
    config = files.read(name, files.CONFIG, files.parse_config)
    try:
        kind, inputs = str(config["architecture"]), config.get("pretrained_cfg", config)
        _, height, width = map(int, inputs["input_size"])
        mean, deviation = ([255 * float(value) for value in inputs[key]] for key in ("mean", "std"))
        crop_share = float(inputs.get("crop_pct", 1))
        arguments = {"global_pool": config.get("global_pool", "avg"), **config.get("model_args", {})}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"the {files.CONFIG} of {name} is not as timm writes it. {SUPPORTED}") from error
    family_of(name, kind)
    for key, value in arguments.items():
        if key not in HARMLESS_ARGUMENTS and (key, value) != ("global_pool", "avg"):
            raise UserError(f"{name} is a {kind} with {key}={value}, which is not supported. {SUPPORTED}")
    tensors = files.read(name, files.TENSORS, files.parse_tensors)
    return Architecture(kind, [height, width], crop_share, mean, deviation, shapes_of(tensors)), tensors


def family_of(name: str, kind: str) -> ModuleType:
    """By name, since some variants differ from a plain network in their formulas alone."""
    for family in FAMILIES:
        if re.fullmatch(family.NAMES, kind):
            return family
    raise UserError(f"{name} is a {kind}, which is not supported. {SUPPORTED}")


def make_layers(
    name: str, architecture: Architecture, weights: Weights, classes: int | None
) -> list[nn.Layer]:
    """Every tensor must find its layer, and every layer its tensors."""
    family = family_of(name, architecture.name)
    try:
        body = family.body(weights)
        head = weights.dense(family.HEAD) if weights.has(family.HEAD) else None
    except KeyError as error:
        raise UserError(f"{name} lacks the {error.args[0]} of a {architecture.name}. {SUPPORTED}") from error
    if weights.unused:
        raise UserError(
            f"{name} holds {min(weights.unused)}, which a {architecture.name} does not. {SUPPORTED}"
        )
    if classes is not None:
        return [*body, nn.Dense(classes, init=nn.truncated_normal(0.01))]
    if head is None:
        raise UserError(f"{name} was published without a head. Give it a new one with classes=K")
    return [*body, head]
