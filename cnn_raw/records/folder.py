"""A run folder: which files it holds, and who may write them."""

import contextlib
import itertools
import json
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cnn_raw.errors import UserError
from cnn_raw.records.checkpoints import Checkpoints
from cnn_raw.records.progress import Progress
from cnn_raw.records.sealed import Damaged, read_files, read_sealed, write_atomically, write_sealed

OUTPUTS = (
    "run.json",
    "metrics.jsonl",
    "layers.jsonl",
    "losses.jsonl",
    "result.json",
    "checkpoints",
    "epochs",
    "curves.png",
    "tensorboard",
)


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def new_folder(parent: Path = Path("runs")) -> Path:
    """Makes a folder named for the time, which no other process gets."""
    parent.mkdir(parents=True, exist_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for count in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := parent / (stamp if count == 1 else f"{stamp}-{count}")).mkdir()
            break
    return path


def folder_and_epoch(name: Path | str) -> tuple[Path, int | str]:
    """RUN, RUN@last or RUN@3 as the folder, and "best", "last" or 3. A path that exists wins."""
    path = Path(name).expanduser()
    if path.exists() or not (named := re.fullmatch(r"(.+)@(best|last|[0-9]+)", str(path))):
        return path, "best"
    return Path(named[1]), int(named[2]) if named[2].isdecimal() else named[2]


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def holds_run(self) -> bool:
        return (self.path / "run.json").exists() or bool(self.checkpoints.newest_first())

    def has_epochs(self) -> bool:
        return any((self.path / name).exists() for name in ("metrics.jsonl", "result.json"))

    def require_run(self) -> None:
        if not self.holds_run():
            raise UserError(
                f"there is no run in {self.path}. Give the folder that train wrote, with its run.json"
            )

    def require_unused(self) -> None:
        if self.holds_run():
            raise UserError(
                f"{self.path} already holds a run. Add --resume to go on, or choose another --out"
            )
        for name in OUTPUTS:
            if (self.path / name).exists():
                raise UserError(f"the run would overwrite {self.path / name}. Choose another --out")

    @contextlib.contextmanager
    def locked(self, *, temporary: bool = False) -> Iterator[None]:
        """Keeps other trainings out. A new or `temporary` folder is removed again if no run begins in it."""
        import filelock  # slow to import, and --help must not wait

        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give a folder as --out")
        made = temporary or not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"another training is using {self.path}. Wait, or choose another --out") from None
        try:
            yield
        finally:
            if made and not self.holds_run():
                with contextlib.suppress(OSError):
                    (self.path / ".lock").unlink()
                    self.path.rmdir()
            lock.release()

    def discard(self, files: Iterable[str]) -> None:
        """Takes back a run that failed before its first step, so that the same command works next time."""
        for folder in (self.checkpoints.path, self.path / "epochs"):
            shutil.rmtree(folder, ignore_errors=True)
        for name in ("run.json", *files):
            (self.path / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # it is not empty
                    (self.path / parent).rmdir()

    def write_info(self, info: Mapping[str, Any], files: Mapping[str, bytes] | None = None) -> dict[str, Any]:
        """Writes run.json, after the files that it names: the user's code, and arrays."""
        for name, content in (files or {}).items():
            if (self.path / name).exists() and (self.path / name).read_bytes() != content:
                raise UserError(f"the run would overwrite {self.path / name}. Choose another --out")
        write_sealed(self.path / "run.json", info, files)
        return self.read_info()

    def read_info(self) -> dict[str, Any]:
        self.require_run()
        info = read_sealed(self.path / "run.json")
        if info["format"] == 1:
            recipe = info["recipe"]
            del recipe["chosen"]
            recipe |= {"settings": {}, "format_1": True, "weight_decay": recipe["weight_decay"] or None}
            info |= {"formula_files": {}, "pretrained": {}}
        return info

    def read_files(self, info: Mapping[str, Any], prefix: str) -> dict[str, bytes]:
        return read_files(self.path / "run.json", info, prefix)

    def write_rows(self, progress: Progress) -> None:
        """The tables are copies of what the checkpoint holds, so no row can be repeated or lost."""
        for name, text in (
            ("metrics.jsonl", json_lines(progress.history)),
            ("layers.jsonl", progress.layers),
            ("losses.jsonl", progress.losses if progress.history else ""),
        ):
            if text:
                write_atomically(self.path / name, text)
            else:
                (self.path / name).unlink(missing_ok=True)

    def write_epoch(self, epoch: int, files: Mapping[str, bytes]) -> None:
        """Keeps an epoch's weights for good, as RUN@N."""
        write_sealed(self.path / "epochs" / str(epoch) / "epoch.json", {"epoch": epoch}, files)

    def kept_epochs(self) -> list[int]:
        return sorted(int(path.parent.name) for path in (self.path / "epochs").glob("[0-9]*/epoch.json"))

    def read_epoch(self, epoch: int) -> dict[str, bytes]:
        record = self.path / "epochs" / str(epoch) / "epoch.json"
        return read_files(record, read_sealed(record))

    def write_result(self, result: Mapping[str, Any] | None) -> None:
        """None marks the run as unfinished."""
        if result is None:
            (self.path / "result.json").unlink(missing_ok=True)
        else:
            write_sealed(self.path / "result.json", result)

    def read_result(self) -> tuple[dict[str, Any] | None, list[str]]:
        """The result, or None for an unfinished run; and its fault, if it is damaged."""
        if not (self.path / "result.json").exists():
            return None, []
        try:
            result = read_sealed(self.path / "result.json")
        except Damaged as error:
            return None, [error.fault]
        del result["format"]
        return result, []
