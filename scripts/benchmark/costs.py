"""The sections that time whole commands on real data."""

import json
import statistics

import numpy as np
from bench import Bench, Row, command
from networks import TUTORIALS
from processes import HERE, PEERS, Process, Worker, epochs

from cnn_raw.data import load_dataset

FULL_LENGTH = 30  # epochs of a `raw` run
ACCURACY_TARGETS = {  # the score, its target, and the share of the speed-run peer's time
    "fast_digits": ("test_accuracy", 0.995, 1 / 80),
    "fast_small": ("test_accuracy", 0.80, 1 / 60),
    "fast": ("test_accuracy", 0.90, 1 / 10),
    "fast_large": ("test_accuracy_tta", 0.94, 1 / 2),
}


def startup(bench: Bench):
    """from launch to the end of the first step"""

    def seconds_to_mark(*arguments) -> float:
        mark = bench.path()
        with Process(*arguments, settings={"MARK": str(mark)}) as process:
            return process.wait_until(mark.exists)

    for name in bench.networks(TUTORIALS, default=["raw"]):
        flags = {"recipe": name, "data": bench.flags.data, "schedule": f"{HERE / 'first_step.py'}:schedule"}
        samples = bench.alternate({
            "import": lambda: seconds_to_mark("-c", "import os, tensorflow; open(os.environ['MARK'], 'w')"),
            "first step": lambda: seconds_to_mark(*command(**flags, out=bench.path())),  # noqa: B023
        })  # fmt: skip
        bare, ours = map(statistics.median, samples.values())
        texts = f"{ours:.1f} s", f"{bare:.1f} s (importing TensorFlow)"
        yield Row(f"Launch to first step, `{name}`", *texts, ours - bare, "{:.1f} s more", samples, most=3)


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
            with Process(*command(recipe=name, seed=seed, out=(run := bench.path()))) as process:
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
