"""The contestants' processes. Only one of them works at a time."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
# With no bytecode on disk, PyTorch would take twice as long to import.
NOT_INHERITED = (*KEEP_MEMORY, "TF_ENABLE_ONEDNN_OPTS", "PYTHONDONTWRITEBYTECODE")
KERAS = {  # name: (arguments, settings)
    "Keras as installed": (["keras_peer.py"], {}),
    "Keras, oneDNN on": (["keras_peer.py"], KEEP_MEMORY | {"TF_ENABLE_ONEDNN_OPTS": "1"}),
    "Keras, oneDNN off": (["keras_peer.py"], KEEP_MEMORY | {"TF_ENABLE_ONEDNN_OPTS": "0"}),
}
FLOAT32 = KERAS | {
    "PyTorch": (["torch_peer.py"], KEEP_MEMORY),
    "PyTorch, compiled": (["torch_peer.py", "compiled"], KEEP_MEMORY),
}
PEERS = FLOAT32 | {
    "PyTorch, bfloat16": (["torch_peer.py", "bfloat16"], KEEP_MEMORY),
    "PyTorch, bfloat16, compiled": (["torch_peer.py", "bfloat16", "compiled"], KEEP_MEMORY),
}


class Process:
    """Python with `arguments`. What it prints is shown only if it fails."""

    def __init__(self, *arguments, settings=None, python=sys.executable, **pipes) -> None:
        inherited = {k: v for k, v in os.environ.items() if k not in NOT_INHERITED}
        shared = {"PYTHONPATH": str(HERE.parents[1]), "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (it lives as long as the process)
        self.launched = time.perf_counter()
        self.child = subprocess.Popen(
            [python, *map(str, arguments)],
            env=inherited | shared | (settings or {}),
            text=True,
            **{"stdout": self.log, "stderr": self.log} | pipes,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error) -> None:
        with self.child, self.log:
            self.child.kill()

    def seconds(self) -> float:
        return time.perf_counter() - self.launched

    def output(self) -> str:
        self.log.seek(0)
        return self.log.read()

    def failure(self) -> RuntimeError:
        return RuntimeError(f"{' '.join(self.child.args)} failed:\n{self.output()[-3000:]}")

    def wait_until(self, condition) -> float:
        """Returns the seconds since launch."""
        while True:
            ended = self.child.poll() is not None
            if condition():
                return self.seconds()
            if ended:
                raise self.failure()
            time.sleep(0.02)

    def finish(self) -> float:
        """Waits for the end. Returns the peak of resident memory in MB."""
        _, status, usage = os.wait4(self.child.pid, 0)
        self.child.returncode = os.waitstatus_to_exitcode(status)
        if self.child.returncode:
            raise self.failure()
        return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


class Worker(Process):
    """A script that ends in `timing.serve`. It is idle once it has been made."""

    def __init__(self, arguments: list[str], settings=None, python=sys.executable) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(HERE / arguments[0], *arguments[1:], settings=settings, python=python, **pipes)
        self.answer()

    def answer(self):
        if not (line := self.child.stdout.readline()):
            raise self.failure()
        return json.loads(line)

    def ask(self, task: str, *arguments):
        print(json.dumps([task, *arguments]), file=self.child.stdin, flush=True)
        return self.answer()


def epochs(run: Path) -> list[dict]:
    """The finished rows of a run that may still be training."""
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def epoch_speeds(arguments: list, run: Path):
    """Yields `images_per_second` over a second or more of epochs, from a training that sleeps in between.

    That pays for start-up once. The first epoch is left out, and so is each one that a sleep cut in two.
    """

    def seconds_from(first: int) -> float:
        return sum(row["train_seconds"] for row in epochs(run)[first:])

    with Process(*arguments) as training:
        while True:
            first = len(epochs(run)) + 1
            training.child.send_signal(signal.SIGCONT)
            training.wait_until(lambda: seconds_from(first) >= 1)  # noqa: B023
            training.child.send_signal(signal.SIGSTOP)
            yield statistics.harmonic_mean([row["images_per_second"] for row in epochs(run)[first:]])
