"""From tensors in PyTorch's names and layout to layers that start at those values."""

from typing import Any

import numpy as np

from cnn_raw import nn
from cnn_raw.errors import UserError
from cnn_raw.nn.initializers import Initializer, Shape, zeros


def shapes_of(tensors: dict[str, np.ndarray]) -> dict[str, str]:
    """The filters and matrices, as {"conv1": "64x3x7x7"}. They decide the size of every layer."""
    weights = {key.removesuffix(".weight"): w for key, w in sorted(tensors.items()) if w.ndim > 1}
    return {name: "x".join(map(str, w.shape)) for name, w in weights.items()}


class Weights:
    """Makes layers by name. Each holds its values in its initializers, so it keeps them wherever it is put.

    With no `tensors`, every value is a placeholder of zero. A name that is missing raises KeyError.
    """

    def __init__(self, shapes: dict[str, str], tensors: dict[str, np.ndarray] | None) -> None:
        self.shapes, self.tensors = shapes, tensors
        self.unused = set(tensors or ())

    def has(self, name: str) -> bool:
        return name in self.shapes

    def shape(self, name: str) -> list[int]:
        """[outputs, inputs, height, width]. A matrix counts as a 1x1 filter."""
        return [*map(int, self.shapes[name].split("x")), 1, 1][:4]

    def blocks(self, stage: str) -> list[str]:
        """The names STAGE.0, STAGE.1 and so on; at least the first."""
        prefix = f"{stage}."
        numbers = {name.removeprefix(prefix).split(".")[0] for name in self.shapes if name.startswith(prefix)}
        return [f"{prefix}{k}" for k in range(max(len(numbers), 1))]

    def take(self, key: str) -> Initializer:
        """Starts a variable at this tensor. For grey images, a filter's three colours are summed."""
        if self.tensors is None:
            return zeros
        published = self.tensors[key]
        self.unused.discard(key)

        def start(shape: Shape, rng: np.random.Generator) -> np.ndarray:
            w = published.transpose(2, 3, 1, 0) if published.ndim == 4 else published.T  # to HWIO
            w = w[None, None] if len(shape) == 4 and w.ndim == 2 else w
            if len(shape) == w.ndim == 4 and (w.shape[2], shape[2]) == (3, 1):
                w = w.sum(2, keepdims=True)
            if w.shape != shape:
                raise UserError(
                    f"the published {key} has shape {w.shape}, but its input here calls for {shape}. "
                    "Give that layer the channels that it was trained on, or put a new layer in its place"
                )
            return w

        return start

    def linear(self, name: str, bias: bool = True) -> dict[str, Any]:
        """The arguments that convolutions and dense layers share."""
        bias_init = self.take(f"{name}.bias") if bias else zeros
        return {"init": self.take(f"{name}.weight"), "bias": bias, "bias_init": bias_init}

    def conv(self, name: str, *, bias: bool = True, **options: Any) -> nn.Layer:
        filters, _, size, _ = self.shape(name)
        return nn.Conv2D(filters, size, **options, **self.linear(name, bias))

    def depthwise(self, name: str) -> nn.Layer:
        return nn.DepthwiseConv2D(self.shape(name)[-1], **self.linear(name))

    def dense(self, name: str) -> nn.Layer:
        return nn.Dense(self.shape(name)[0], **self.linear(name))

    def layer_norm(self, name: str, epsilon: float) -> nn.Layer:
        gamma, beta = self.take(f"{name}.weight"), self.take(f"{name}.bias")
        return nn.LayerNorm(epsilon, gamma_init=gamma, beta_init=beta)

    def batch_norm(self, name: str, momentum: float, epsilon: float) -> nn.Layer:
        self.unused.discard(f"{name}.num_batches_tracked")
        return nn.BatchNorm(
            momentum,
            epsilon,
            gamma_init=self.take(f"{name}.weight"),
            beta_init=self.take(f"{name}.bias"),
            mean_init=self.take(f"{name}.running_mean"),
            variance_init=self.take(f"{name}.running_var"),
        )
