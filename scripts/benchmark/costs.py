"""The sections that time whole commands on real data."""

import json
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
from bench import Bench, Row, command
from networks import TUTORIALS
from PIL import Image
from processes import HERE, KEEP_MEMORY, PEERS, Process, Worker, epochs

from cnn_raw.data import load_dataset, split_dataset

FULL_LENGTH = 30  # epochs of a `raw` run
ACCURACY_TARGETS = {  # the score, its target, and the share of the speed-run peer's time
    "fast_digits": ("test_accuracy", 0.995, 1 / 80),
    "fast_small": ("test_accuracy", 0.80, 1 / 60),
    "fast": ("test_accuracy", 0.90, 1 / 10),
    "fast_large": ("test_accuracy_tta", 0.94, 1 / 2),
}


def startup(bench: Bench):
    """from launch to the end of the first step, with the cache of machine code empty and warm"""

    def seconds_to_mark(arguments: list, settings: dict) -> float:
        mark = bench.path()
        with Process(*arguments, settings=settings | {"MARK": str(mark)}) as process:
            return process.wait_until(mark.exists)

    def first_step(name: str, cache: dict) -> float:
        schedule = f"{HERE / 'first_step.py'}:schedule"
        flags = {"recipe": name, "data": bench.flags.data, "schedule": schedule, "out": bench.path()}
        return seconds_to_mark(command(**flags, warmup=0), cache)  # a warm-up would put off the schedule

    bare_import = ["-c", "import os, tensorflow; open(os.environ['MARK'], 'w')"]
    for name in bench.networks([*TUTORIALS, "resnet20"], default=["all_conv", "resnet20"]):
        samples = bench.alternate(
            {"import": partial(seconds_to_mark, bare_import, {})} | empty_and_warm(bench, first_step, name)
        )
        bare = statistics.median(samples["import"])
        for cache, most in (("empty", 1), ("warm", 0.6)):
            ours = statistics.median(samples[cache])
            what = f"Launch to first step, `{name}`, {cache} cache"
            texts = f"{ours:.1f} s", f"{bare:.1f} s (importing TensorFlow)"
            yield Row(what, *texts, ours / bare - 1, "{:.2f} imports more", samples, most=most)


def empty_and_warm(bench: Bench, measure, *arguments) -> dict:
    """Two contestants that call measure(*arguments, settings): with no machine code on disk, and with all."""
    measure(*arguments, warm := bench.empty_cache())
    return {
        "empty": lambda: measure(*arguments, bench.empty_cache()),
        "warm": lambda: measure(*arguments, warm),
    }


def photos(bench: Bench):
    """`finetune` from a cold start, beside a logistic regression on timm's features"""
    if not bench.has("timm", "sklearn"):
        print("The section photos needs timm and scikit-learn: pip install '.[benchmark]'", file=sys.stderr)
        return
    accuracies = {}

    def ours(folder: Path, cache: dict) -> float:
        run, undecoded = bench.path(), {"CNN_RAW_DATA": str(bench.path())}
        with Process(
            *command(recipe="finetune", data=folder, out=run), settings=cache | undecoded
        ) as process:
            process.finish()
            seconds, result = process.seconds(), json.loads((run / "result.json").read_text())
        accuracies["ours"] = result[f"{held_out(folder).name}_accuracy"]
        return seconds

    def peer(folder: Path) -> float:  # `ours` has fetched the weights by now, so it need not wait for the hub
        arguments = HERE / "timm_peer.py", folder / "train", held_out(folder)
        settings = KEEP_MEMORY | {"HF_HUB_OFFLINE": "1"}
        with Process(*arguments, settings=settings, python=bench.flags.torch) as process:
            process.finish()
            accuracies["peer"] = float(process.output().split()[-1])
            return process.seconds()

    for folder in bench.flags.photos or [as_photos(bench.flags.data, bench.path())]:
        name = folder.name if bench.flags.photos else f"600 images of {bench.flags.data}"
        contestants = empty_and_warm(bench, ours, folder) | {"peer": partial(peer, folder)}
        peer(folder)  # everyone has now run once, so no one waits for the disk
        samples = bench.alternate(contestants)
        theirs = statistics.median(samples["peer"])
        for cache in ("empty", "warm"):
            own = statistics.median(samples[cache])
            what, texts = (
                f"Time of `finetune`, {name}, {cache} cache",
                (f"{own:.1f} s", f"{theirs:.1f} s (timm)"),
            )
            yield Row(what, *texts, own / theirs, "{:.2f}x", samples, most=0.7)
        own, theirs = (round(accuracies[who], 6) for who in ("ours", "peer"))
        texts = f"{own:.1%}", f"{theirs:.1%} (timm)"
        yield Row(
            f"Accuracy of `finetune`, {name}", *texts, 100 * (own - theirs), "{:+.1f} points", {}, least=0
        )


def held_out(folder: Path) -> Path:
    return folder / ("test" if (folder / "test").is_dir() else "val")


def as_photos(source: str, folder: Path) -> Path:
    """Writes 300 training images and 300 test images as PNG files, in folders by class."""
    data = split_dataset(load_dataset(source), val_fraction=0, seed=0, limit=300)
    for name, split in (("train", data.train), ("test", data.test)):
        for k, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            (folder / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.squeeze()).save(folder / name / str(label) / f"{k}.png")
    return folder


def job(bench: Bench):
    """peak memory, and the time that a `raw` run spends on other things than steps"""
    data, run, length = load_dataset(bench.flags.data), bench.path(), bench.flags.epochs
    with Process(*command(data=bench.flags.data, epochs=length, out=run)) as ours:
        marks = [ours.wait_until((run / "run.json").exists)]
        marks += [ours.wait_until(lambda n=n: len(epochs(run)) > n) for n in range(length)]
        peak, end = ours.finish(), ours.seconds()
    steps = [row["train_seconds"] for row in epochs(run)]
    rest = (np.diff(marks) - steps).tolist()
    more = FULL_LENGTH - length  # the epochs that were not run count as the typical one that was
    other = sum(rest) + end - marks[-1] + more * statistics.median(rest[1:])
    total = end + more * statistics.median(np.diff(marks)[1:])
    what = f"Validation, checkpoints and figures, `raw` ({length} epochs, scaled to {FULL_LENGTH})"
    samples = {"steps": steps, "rest": rest, "after the last epoch": [end - marks[-1]]}
    yield Row(what, f"{other:.1f} s", f"{total:.1f} s (the run)", other / total, "{:.1%}", samples, most=0.12)

    splits = {"train": data.train, "test": data.test}
    arrays = {f"x_{name}": split.images for name, split in splits.items()}
    np.savez(file := bench.path(".npz"), **arrays, **{f"y_{name}": s.labels for name, s in splits.items()})
    with Worker(*PEERS["Keras as installed"]) as keras:  # the others keep freed memory, and so peak higher
        accuracy = keras.ask("whole_job", str(file), length)
        keras.child.stdin.close()
        theirs, seconds = keras.finish(), keras.seconds()
    texts, samples = (f"{peak:,.0f} MB", f"{theirs:,.0f} MB (Keras)"), {"ours": [peak], "Keras": [theirs]}
    yield Row("Peak memory, `raw`", *texts, peak / theirs, "{:.2f}x", samples, most=1)
    own = json.loads((run / "result.json").read_text())["test_accuracy"]
    texts = f"{own:.2%} in {end:.0f} s", f"{accuracy:.2%} in {seconds:.0f} s (Keras)"
    yield Row(f"The whole `raw` job, {length} epochs", *texts, seconds / end, "{:.2f}x", {})


def accuracy(bench: Bench):
    """the fast recipes from a cold start, as a share of the speed-run peer's time (needs PyTorch)"""
    if "PyTorch" not in bench.peers:
        return
    speed_run = bench.peer("PyTorch")
    before = speed_run.ask("speed_run", bench.flags.rounds)
    for name in bench.flags.recipes:
        score, least, share = ACCURACY_TARGETS[name]
        samples = {"peer": [before], "seconds": [], "results": []}
        for seed in bench.flags.seeds:
            arguments = command(recipe=name, seed=seed, out=(run := bench.path()))
            with Process(*arguments, settings=bench.empty_cache()) as process:
                process.finish()
                samples["seconds"].append(process.seconds())
            samples["results"].append(json.loads((run / "result.json").read_text()))
            samples["peer"].append(before := speed_run.ask("speed_run", bench.flags.rounds))
        ours, peer = statistics.median(samples["seconds"]), statistics.median(samples["peer"])
        texts = f"{ours:.1f} s", f"{peer:,.0f} s (speed-run peer)"
        yield Row(f"Time of `{name}`", *texts, peer / ours, "1/{:.1f}", samples, least=1 / share)
        for key in dict.fromkeys(["test_accuracy", score]):
            scores = [result[key] for result in samples["results"]]
            spread = f"deviation {statistics.stdev(scores):.2%}" if len(scores) > 1 else ""
            what = f"Accuracy of `{name}`, {'one view' if key == 'test_accuracy' else 'several views'}"
            texts, mean = (f"{len(scores)} seed{'s' * (len(scores) > 1)}", spread), statistics.mean(scores)
            yield Row(what, *texts, mean, "{:.2%}", {key: scores}, least if key == score else None)
