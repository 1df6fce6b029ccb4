"""The sections that measure images a second."""

import contextlib
import functools

from bench import Bench, command, speed_row
from networks import OTHERS, TUTORIALS
from processes import PEERS, Process, Worker, epoch_speeds

START = "import tensorflow as tf; tf.ones(1); "
FIT = "import cnn_raw; cnn_raw.fit(cnn_raw.preset({recipe!r}).replace(**{fields!r}), {out!r})"
LAUNCHES = {
    "command": lambda flags: command(**flags),
    "--kernels plain": lambda flags: command(**flags, kernels="plain"),
    "fit": lambda flags: ["-c", fit_script(**flags)],
    "fit after TensorFlow": lambda flags: [
        "-c",
        START + fit_script(**flags),
    ],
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


def training(bench: Bench):
    """the five tutorial networks, through the command"""
    for name in bench.networks(TUTORIALS):
        yield speed_row(f"Training `{name}`", race(bench, name, ["command"]), "command", PEERS, 2)


def untuned(bench: Bench):
    """seven other networks, against the peers and against --kernels plain"""
    for name in bench.networks(OTHERS):
        samples = race(bench, name, ["command", "--kernels plain"])
        target = None if name == "five_and_strided" else 1.5  # 3x3 filters do not dominate that one
        yield speed_row(f"Training {name}", samples, "command", PEERS, target)
        yield speed_row(f"Training {name}", samples, "command", ["--kernels plain"], 1)


def python(bench: Bench):
    """`fit` against the command"""
    for name in bench.networks(TUTORIALS, default=["raw"]):
        samples = race(bench, name, list(LAUNCHES), peers=False)
        yield speed_row(f"`fit`, `{name}`", samples, "fit", ["command"], 0.95)
        late = f"`fit` once TensorFlow has started, `{name}`"
        yield speed_row(late, samples, "fit after TensorFlow", ["--kernels plain"], 1)


def inference(bench: Bench):
    """`evaluate` and `predict` on 10,000 images, and one image"""
    count = max(1, round(10_000 * min(bench.flags.length, 1)))
    for name in bench.networks(TUTORIALS | OTHERS, default=["raw"]):
        run = str(bench.path())
        with Process(*command(**bench.recipe_on_noise(name, 1, count), epochs=1, out=run)) as process:
            process.finish()
        with Worker("our_worker.py") as worker:
            ours = {task: functools.partial(worker.ask, task, run) for task in ("predict", "evaluate")}
            samples = bench.alternate(bench.asking("infer", name, count) | ours)
            for task in ours:
                yield speed_row(f"`{task}`, {count:,} images, `{name}`", samples, task, PEERS, 2)
            keras = {peer: ask for peer, ask in bench.asking("infer_one", name).items() if "Keras" in peer}
            samples = bench.alternate(keras | {"predict": functools.partial(worker.ask, "predict_one", run)})
            yield speed_row(f"One image, `{name}`", samples, "predict", PEERS, 2, "calls/s")
