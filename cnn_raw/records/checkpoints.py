"""The checkpoints/ folder. Each checkpoint is complete in itself, with a copy of the best weights so far."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from cnn_raw.errors import UserError
from cnn_raw.records.progress import Progress
from cnn_raw.records.sealed import read_files, read_sealed, sync_folder, write_sealed


class Checkpoint(NamedTuple):
    progress: Progress
    files: dict[str, bytes]  # latest.* resumes training; best.* and last.* are two epochs as they were scored


def renamed(files: Mapping[str, bytes], old: str, new: str) -> dict[str, bytes]:
    """The files OLD.*, as NEW.*."""
    return {new + name[len(old) :]: content for name, content in files.items() if name.startswith(f"{old}.")}


def last_epoch(files: Mapping[str, bytes]) -> str:
    """What the last finished epoch's files are called. There is no last.* while it is the best."""
    return "last" if "last.json" in files else "best"


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.intact: Path | None = None  # the newest that was written or read whole

    def newest_first(self) -> list[Path]:
        return sorted(self.path.glob("step-" + "[0-9]" * 9), reverse=True)

    def write(self, checkpoint: Checkpoint) -> None:
        """Commits a checkpoint, and only then removes all others but the one before it."""
        folder = self.path / f"step-{checkpoint.progress.step:09d}"
        try:
            write_sealed(folder / "state.json", {"progress": asdict(checkpoint.progress)}, checkpoint.files)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)  # on a full disk, this gives the space back
            raise
        sync_folder(self.path)
        for other in self.newest_first():
            if other not in (folder, self.intact):
                shutil.rmtree(other)
        self.intact = folder

    def read(self, prefix: str | tuple[str, ...] = "") -> tuple[Checkpoint | None, list[str]]:
        """The newest checkpoint whose files named `prefix`* are intact, and the fault of each newer one."""
        faults = []
        for folder in self.newest_first():
            try:
                state = read_sealed(folder / "state.json")
                files = read_files(folder / "state.json", state, prefix)
            except UserError as error:
                faults.append(getattr(error, "fault", str(error)))
                continue
            self.intact = folder
            progress = Progress(**state["progress"])
            if state["format"] == 1:  # it did not note its best epoch, which was always chosen so
                for row in progress.history:
                    progress.choose(row, "max:val_accuracy")
            return Checkpoint(progress, files), faults
        return None, faults
