"""Does to real training processes what goes wrong in the field, and counts the right outcomes.

    python scripts/faults.py [--only kills damage ...] [--kills 100] [--files N] [--kernels plain]

Each process is forked after TensorFlow's import, which makes it cheap. Linux only.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from cnn_raw import fit, preset, train
from cnn_raw.figures import curves  # noqa: F401  (imported once, before the forks)

RUN = "--data digits --limit 160 --batch_size 32 --epochs 4 --shift 0.1 --flip --device cpu"
FORK = multiprocessing.get_context("fork")


class Training:
    """`cnn-raw train` in a process of its own. `setup` runs there first."""

    def __init__(self, out, flags, setup=None):
        self.out, self.log = out, tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = FORK.Process(target=self.main, args=([*flags.split(), "--out", str(out)], setup))
        self.process.start()

    def main(self, words, setup):
        for stream in (1, 2):
            os.dup2(self.log.fileno(), stream)
        if setup:
            setup()
        sys.exit(train.main(words))

    def wait_for(self, condition):
        while self.process.is_alive() and not condition():
            time.sleep(0.0005)

    def end(self):
        """The exit status, and all that was printed."""
        self.process.join(300)
        self.process.kill()
        self.log.seek(0)
        return self.process.exitcode, self.log.read()

    def refuses(self, words):
        status, text = self.end()
        return status == 2 and words in text and "Traceback" not in text


def outcome(out):
    if not (out / "result.json").exists():
        return None
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    result = json.loads((out / "result.json").read_text())
    return (
        result["weights_sha256"],
        result["test_accuracy"],
        [(r["epoch"], r["train_loss"], r["val_loss"]) for r in rows],
    )


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.name != ".lock"}


class Faults:
    """Each method yields, for each trial, its name and whether it came out right."""

    def __init__(self, root, options):
        self.root, self.options, self.rng = root, options, random.Random(options.seed)
        self.flags = f"{RUN} --kernels {options.kernels}"
        self.whole = root / "runXwhole1"
        unbroken = Training(self.whole, self.flags)
        unbroken.wait_for((self.whole / "run.json").exists)
        started = time.monotonic()
        status, text = unbroken.end()
        assert status == 0, text
        self.seconds, self.expected = time.monotonic() - started, outcome(self.whole)

    def resumes(self, out):
        return Training(out, "--resume").end()[0] == 0 and outcome(out) == self.expected

    def kills(self):
        """Half of the signals come at a random time, and half while a checkpoint is being written."""
        landed = 0
        while landed < self.options.kills:
            out, number = (
                self.root / "killed",
                self.rng.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT]),
            )
            shutil.rmtree(out, ignore_errors=True)
            run, in_save = Training(out, self.flags), landed % 2
            first = f"checkpoints/step-{5 * self.rng.randrange(5):09d}" if in_save else "run.json"
            run.wait_for((out / first).exists)
            time.sleep(self.rng.uniform(0, 0.02 if in_save else self.seconds))
            if run.process.is_alive():
                os.kill(run.process.pid, number)
            if run.end()[0] != 0:  # else it had finished
                landed += 1
                yield f"{number.name} after {first}", self.resumes(out)

    def damage(self):
        """Right is the unbroken run's result, with a note of any fall back; or a refusal by name."""
        names = sorted(path.relative_to(self.whole).as_posix() for path in contents(self.whole))
        for name in self.rng.sample(names, min(self.options.files, len(names))):
            content = (self.whole / name).read_bytes()
            half = len(content) // 2
            garbled = content[:half] + bytes([content[half] ^ 1]) + content[half + 1 :]
            for kind, damaged in (("truncated", content[:half]), ("garbled", garbled), ("removed", None)):
                shutil.rmtree(out := self.root / "damaged", ignore_errors=True)
                (shutil.copytree(self.whole, out) / name).unlink()
                if damaged:
                    (out / name).write_bytes(damaged)
                run = Training(out, "--resume")
                status, text = run.end()
                told = ("falling back" in text) == ("step-000000020" in name)
                yield (
                    f"{name} {kind}",
                    run.refuses(name) or (status == 0 and told and outcome(out) == self.expected),
                )

    def folders(self):
        def fill_disk():  # a limit on the size of files fails a write half way, as a full disk does
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

        def obey_permissions():  # root may write anywhere until it gives up its capabilities
            ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())

        sibling, out = contents(self.whole), self.root / "run*whole[1]"
        first = Training(out, f"{self.flags} --epochs 2")
        first.wait_for((out / "run.json").exists)
        os.kill(first.process.pid, signal.SIGSTOP)
        yield "two trainings in one folder", Training(out, "--resume").refuses("another training")
        os.kill(first.process.pid, signal.SIGCONT)
        first.end()
        before = contents(out / "checkpoints")
        refused = Training(out, "--resume --epochs 4", fill_disk).refuses("free space")
        yield "a full disk", refused and contents(out / "checkpoints") == before
        before = contents(out)
        out.chmod(0o555)
        refused = Training(out, "--resume", obey_permissions).refuses("permissions")
        out.chmod(0o755)
        yield "a read-only folder", refused and contents(out) == before
        yield "* and [1] in the path", self.resumes(out) and contents(self.whole) == sibling

    def divergence(self):
        run = Training(out := self.root / "diverged", f"{self.flags} --learning_rate 1e9")
        yield (
            "a rate of 1e9",
            run.refuses("at step") and run.refuses("layer") and any(out.rglob("state.json")),
        )

    def workers(self):
        def cluster(out, flags):
            with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
                jobs = {"worker": [f"127.0.0.1:{free.getsockname()[1]}" for free in (a, b)]}
            configs = [
                json.dumps({"cluster": jobs, "task": {"type": "worker", "index": k}}) for k in range(2)
            ]
            return [Training(out, flags, lambda c=c: os.environ.update(TF_CONFIG=c)) for c in configs]

        flags = (
            f"{self.flags} --limit 65 --optimizer sgd --learning_rate 1e-4"  # the last batch has one image
        )
        alone, pair, broken = (self.root / name for name in ("alone", "pair", "broken"))
        Training(alone, f"{flags} --kernels plain").end()
        (status, text), other = (worker.end() for worker in cluster(pair, flags))
        assert status == 0, text
        yield "only the chief prints the table", other[0] == 0 and "epoch" in text and "epoch" not in other[1]
        yield "two workers train like one", abs(outcome(pair)[2][-1][1] - outcome(alone)[2][-1][1]) < 1e-3
        workers = cluster(broken, flags)
        workers[0].wait_for((broken / "metrics.jsonl").exists)
        workers.pop(self.rng.randrange(2)).process.kill()
        yield "the survivor says so", workers[0].refuses("another worker")
        statuses = [worker.end()[0] for worker in cluster(broken, "--resume")]
        yield "both resume", statuses == [0, 0] and outcome(broken) == outcome(pair)

    def memory(self):
        """Right is a peak that rises under 5% in the second half of the work."""
        recipe = preset("raw").replace(data="digits", limit=32)
        jobs = {
            # Both halves hold a resume, whose graphs lie beside the last ones until those are collected.
            "200 epochs": [(recipe.replace(epochs=n), "long") for n in (50, 100, 150, 200)],
            "20 models": [(recipe.replace(epochs=1, seed=n), f"model{n}") for n in range(20)],
        }
        for name, runs in jobs.items():
            with FORK.Pool(1) as pool:
                peaks = pool.starmap(
                    peak_after, [(r, self.root / out, self.options.kernels) for r, out in runs]
                )
            half, whole = peaks[len(peaks) // 2 - 1], peaks[-1]
            print(f"{name}: {half} MB half way, {whole} MB at the end")
            yield name, whole < 1.05 * half


def peak_after(recipe, out, kernels):
    fit(recipe, out, resume=True, kernels=kernels, quiet=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main():
    kinds = ["kills", "damage", "folders", "divergence", "workers", "memory"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--files", type=int, default=100, help="damage at most this many files")
    parser.add_argument("--kernels", choices=("auto", "plain"), default="auto")
    parser.add_argument("--seed", type=int, default=0)
    options, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as root:
        faults = Faults(Path(root), options)
        for kind in options.only:
            trials = list(getattr(faults, kind)())
            wrong = [name for name, right in trials if not right]
            print(
                f"{kind}: {len(trials) - len(wrong)} of {len(trials)} right",
                *wrong,
                sep="\n  wrong: ",
                flush=True,
            )
            failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
