"""The sections that measure images a second."""

import contextlib
import functools
import statistics
import sys

import numpy as np
from bench import Bench, Row, command, fastest, speed_row
from networks import NETWORKS, OTHERS, TODAYS, TUTORIALS
from processes import FLOAT32, KERAS, PEERS, Process, Worker, epoch_speeds
from timing import gigaflops

BFLOAT16 = "PyTorch, bfloat16"
START = "import tensorflow as tf; tf.ones(1); "
FIT = "import cnn_raw; cnn_raw.fit(cnn_raw.preset({recipe!r}).replace(**{fields!r}), {out!r})"
LAUNCHES = {
    "command": lambda flags: command(**flags),
    "--kernels plain": lambda flags: command(**flags, kernels="plain"),
    "--precision mixed_bfloat16": lambda flags: command(**flags, precision="mixed_bfloat16"),
    "fit": lambda flags: ["-c", fit_script(**flags)],
    "fit after TensorFlow": lambda flags: ["-c", START + fit_script(**flags)],
}


def fit_script(recipe: str, out: str, **fields) -> str:
    return FIT.format(recipe=recipe, fields=fields, out=out)


def race(bench: Bench, name: str, launches: list[str], *, peers: bool = True) -> dict[str, list[float]]:
    batches = bench.batches(name)
    flags = bench.recipe_on_noise(name, batches) | {"epochs": 10_000}
    contestants = bench.asking("train", name, batches) if peers else {}
    with contextlib.ExitStack() as stack:
        for launch in launches:
            out = bench.path()
            speeds = epoch_speeds(LAUNCHES[launch](flags | {"out": str(out)}), out)
            contestants[launch] = stack.enter_context(contextlib.closing(speeds)).__next__
        return bench.alternate(contestants)


def in_each_precision(bench: Bench, name: str) -> list[Row]:
    """float32 against the peers in float32; then, if the machine has bfloat16, our best against theirs."""
    launches = ["command", *["--precision mixed_bfloat16"] * (BFLOAT16 in bench.peers)]
    samples = race(bench, name, launches)
    rows = [speed_row(f"Training `{name}`", samples, "command", FLOAT32, 2)]
    if BFLOAT16 in bench.peers:
        _, ours = fastest(samples, launches)
        what = (
            f"Training `{name}` in any precision (ours is {'float32' if ours == 'command' else 'bfloat16'})"
        )
        rows.append(speed_row(what, samples, ours, PEERS, 2))
    return rows


def training(bench: Bench):
    """the five tutorial networks, through the command"""
    ratios = []
    for name in bench.networks(TUTORIALS):
        yield from (rows := in_each_precision(bench, name))
        ratios.append(rows[0].figure)
    if len(ratios) == len(TUTORIALS):
        mean = statistics.geometric_mean(ratios)
        yield Row("The geometric mean of the five, in float32", "", "", mean, "{:.2f}x", {}, least=3)


def today(bench: Bench):
    """five networks of today's papers, and the machine's rate of matrix products (needs PyTorch)"""
    if "PyTorch" not in bench.peers:
        return
    measuring = {peer: ask for peer, ask in bench.asking("products").items() if peer in ("PyTorch", BFLOAT16)}
    square = np.ones((2048, 2048), np.float32)
    rates = bench.alternate(measuring | {"NumPy": lambda: gigaflops(lambda: square @ square, len(square))})
    limit, whose = fastest(rates, ["PyTorch", "NumPy"])
    yield Row("Large matrix products, float32", "", whose, limit, "{:,.0f} GFLOP/s", rates)
    if BFLOAT16 in rates:
        yield Row("The same in bfloat16", "", "PyTorch", fastest(rates, [BFLOAT16])[0], "{:,.0f} GFLOP/s", {})
    for name in bench.networks(TODAYS):
        row, *others = in_each_precision(bench, name)
        each = bench.peer("PyTorch").ask("operations", name) / 1e9
        rate = each * statistics.median(row.samples["command"])
        # Twice the peer may lie beyond the machine. The target is then 70% of its rate.
        yield row._replace(least=min(row.least, row.figure * 0.7 * limit / rate))
        texts = f"{rate:,.0f} GFLOP/s", f"{each:.2f} GFLOP an image"
        yield Row(f"Its share of the rate of products, `{name}`", *texts, rate / limit, "{:.0%}", {})
        yield from others


def untuned(bench: Bench):
    """ten other networks, three with a user's own norms: against the peers and against --kernels plain"""
    for name in bench.networks(OTHERS):
        samples = race(bench, name, ["command", "--kernels plain"])
        yield speed_row(f"Training {name}", samples, "command", FLOAT32, 2)
        yield speed_row(f"Training {name}", samples, "command", ["--kernels plain"], 1)


def python(bench: Bench):
    """`fit` against the command"""
    for name in bench.networks(TUTORIALS, default=["raw"]):
        samples = race(
            bench, name, ["command", "--kernels plain", "fit", "fit after TensorFlow"], peers=False
        )
        yield speed_row(f"`fit`, `{name}`", samples, "fit", ["command"], 0.95)
        late = f"`fit` once TensorFlow has started, `{name}`"
        yield speed_row(late, samples, "fit after TensorFlow", ["--kernels plain"], 1)


def published(bench: Bench):
    """`predict` with published networks at 224 pixels: beside timm, and one image beside onnxruntime"""
    if not bench.has("timm"):
        print("The section published needs timm: pip install '.[benchmark]'", file=sys.stderr)
        return
    pixels, labels = (
        np.random.default_rng(0).integers(256, size=(80, 224, 224, 3), dtype=np.uint8),
        np.arange(80) % 2,
    )
    np.savez(data := bench.path(".npz"), x_train=pixels[:8], y_train=labels[:8], x_test=pixels, y_test=labels)
    for name in ("resnet18.a1_in1k", "convnext_atto.d2_in1k"):
        run, export = str(bench.path()), str(bench.path(".onnx"))
        for arguments in (
            command(recipe="finetune", backbone=name, data=data, val_fraction=0, out=run),
            ["-m", "cnn_raw.export", run, "--format", "onnx", "--output", export],
        ):
            with Process(*arguments) as process:
                process.finish()
        peers = {
            peer: ask
            for peer, ask in bench.asking("infer_timm", name, len(pixels)).items()
            if peer not in KERAS
        }
        with Worker(["our_worker.py"]) as worker:
            samples = bench.alternate(peers | {"predict": functools.partial(worker.ask, "predict", run)})
            yield speed_row(f"`predict`, {len(pixels)} images, `{name}`", samples, "predict", FLOAT32, 2)
            one = {"predict": ("predict_one", run), "onnxruntime": ("onnxruntime_one", export)}
            samples = bench.alternate(
                {who: functools.partial(worker.ask, *task) for who, task in one.items()}
            )
            yield speed_row(f"One image, `{name}`", samples, "predict", ["onnxruntime"], 1, "calls/s")


def inference(bench: Bench):
    """`evaluate` and `predict` on 10,000 images, and one image"""
    count = max(1, round(10_000 * min(bench.flags.length, 1)))
    for name in bench.networks(NETWORKS, default=["raw"]):
        run = str(bench.path())
        with Process(*command(**bench.recipe_on_noise(name, 1, count), epochs=1, out=run)) as process:
            process.finish()
        with Worker(["our_worker.py"]) as worker:
            ours = {task: functools.partial(worker.ask, task, run) for task in ("predict", "evaluate")}
            samples = bench.alternate(bench.asking("infer", name, count) | ours)
            for task in ours:
                yield speed_row(f"`{task}`, {count:,} images, `{name}`", samples, task, FLOAT32, 2)
            keras = {peer: ask for peer, ask in bench.asking("infer_one", name).items() if peer in KERAS}
            samples = bench.alternate(keras | {"predict": functools.partial(worker.ask, "predict_one", run)})
            yield speed_row(f"One image, `{name}`", samples, "predict", PEERS, 2, "calls/s")
