"""PyTorch twins of the networks, with channels_last and fused Adam, and the process that times them."""

import functools
import time

import torch
from networks import CLASSES, NETWORKS, Network
from timing import cores, fastest_batch_size, images_a_second, serve
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Flatten(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)  # in memory order, so nothing is copied


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gain(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        return x * self.gain


def twin(network: Network) -> nn.Module:
    channels, flat = network.shape[-1], False

    def conv(filters, size=3, stride=1):
        nonlocal channels
        channels = filters
        padding = size // 2 if network.padding == "same" else 0
        return nn.LazyConv2d(filters, size, stride, padding, bias=network.conv_bias)

    def dense(units):
        nonlocal flat
        flat = True
        return nn.LazyLinear(units)

    def norm():
        return (nn.LazyBatchNorm1d if flat else nn.LazyBatchNorm2d)(eps=1e-3, momentum=0.01)

    model = nn.Sequential(*network.build({
        "conv": conv, "dense": dense, "norm": norm, "drop": nn.Dropout, "flatten": Flatten,
        "relu": lambda: nn.ReLU(inplace=True), "leaky": lambda: nn.LeakyReLU(0.2, inplace=True),
        "pool": lambda: nn.MaxPool2d(2), "padded_pool": lambda: nn.MaxPool2d(2, ceil_mode=True),
        "average": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "residual": lambda n: Residual(conv(n), norm(), nn.ReLU(inplace=True), conv(n), norm()),
        "gain": lambda: Gain(channels),
    }))  # fmt: skip
    model.to(DEVICE)(examples(2, network.shape)[0])  # gives the lazy layers their shapes
    return model.to(memory_format=torch.channels_last)


def examples(count, shape):
    x = torch.rand(count, *shape, device=DEVICE).permute(0, 3, 1, 2)  # channels last in memory
    return x, torch.randint(CLASSES, (count,), device=DEVICE)


def seconds_a_step(step, steps: int, untimed: int) -> float:
    for _ in range(untimed):
        step().item()
    start = time.perf_counter()
    for _ in range(steps):
        loss = step()
    loss.item()  # waits for a GPU
    return (time.perf_counter() - start) / steps


@functools.lru_cache(1)
def stepper(name: str):
    network = NETWORKS[name]
    model, (x, y) = twin(network), examples(network.batches * network.batch_size, network.shape)
    penalized = [w for w in model.parameters() if w.ndim > 1][:-1]
    rest = [w for w in model.parameters() if not any(w is other for other in penalized)]
    groups = [{"params": penalized, "weight_decay": 2 * network.l2}, {"params": rest}]
    optimizer = torch.optim.Adam(groups, network.learning_rate, eps=network.epsilon, fused=True)

    def step():
        rows = torch.randint(len(x), (network.batch_size,), device=DEVICE)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(
            model(x[rows].contiguous(memory_format=torch.channels_last)), y[rows]
        )
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(name: str, batches: int) -> float:
    return NETWORKS[name].batch_size / seconds_a_step(stepper(name), batches, untimed=2)


@functools.lru_cache(1)
def predictor(name: str, count: int):
    model, (x, _) = twin(NETWORKS[name]).eval(), examples(count, NETWORKS[name].shape)

    @torch.inference_mode()
    def predict(count, size):
        return torch.cat([model(batch) for batch in x[:count].split(size)]).cpu()

    return functools.partial(predict, count, fastest_batch_size(predict, count))


def infer(name: str, count: int) -> float:
    return images_a_second(predictor(name, count), count)


def speed_run(steps: int) -> float:
    """Seconds for the forward and backward passes of 8 epochs of airbench's network, scaled from `steps`.

    The network is that of Keller Jordan's airbench94 (arXiv 2404.00498), at batch 500.
    """
    layers = [nn.Conv2d(3, 24, 2).requires_grad_(False), nn.GELU()]
    for inputs, width in ((24, 64), (64, 256), (256, 256)):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(width), nn.GELU(), nn.Conv2d(width, width, 3, padding=1, bias=False)]
        layers += [nn.BatchNorm2d(width), nn.GELU()]
    model = nn.Sequential(*layers, nn.MaxPool2d(3), Flatten(), nn.Linear(256, CLASSES, bias=False))
    model.to(DEVICE, memory_format=torch.channels_last)
    x, y = examples(500, (32, 32, 3))

    def step():
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        return loss

    return seconds_a_step(step, steps, untimed=2) * 8 * 50_000 / 500


if __name__ == "__main__":
    torch.set_num_threads(min(torch.get_num_threads(), cores()))
    torch.backends.cudnn.benchmark = True
    serve(train, infer, speed_run)
