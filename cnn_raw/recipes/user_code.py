"""Executes a user's Python file, and tells their lines of a traceback from ours.

The file's folder becomes a private package, whose modules import one another whenever they like. So two
runs can hold two versions of one helper file, and an edit is never hidden by Python's caches.
"""

import builtins
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from cnn_raw.errors import UserError
from cnn_raw.recipes.sources import PACKAGE, PRIVATE, is_installed, remember_text, text_of


class PrivatePackage:
    """Finds and loads the modules of one folder, for Python's import system."""

    def __init__(self, folder: Path, entry: Path) -> None:
        self.name, self.folder, self.entry = f"{PRIVATE}{len(PACKAGES)}", folder, entry
        self.specs: list[ModuleSpec] = []  # of the modules executed so far
        self.module: ModuleType | None = None  # of `entry`, once it has run to its end
        *parents, _ = entry.relative_to(folder).parts
        self.entry_name = ".".join([self.name, *parents, entry.stem.replace(".", "_")])
        spec = ModuleSpec(self.name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[self.name] = importlib.util.module_from_spec(spec)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{self.name}."):
            return None
        if name == self.entry_name:
            spec = importlib.util.spec_from_file_location(name, self.entry)
        else:
            spec = PathFinder.find_spec(name, path)
        if spec and str(spec.origin).endswith(".py"):
            spec.loader = self  # type: ignore[assignment]
            remember_text(spec)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes the module in its usual way."""

    def exec_module(self, module: Any) -> None:
        self.specs.append(module.__spec__)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.import_module}
        exec(compile(text_of(module.__spec__), module.__file__, "exec", dont_inherit=True), vars(module))

    def import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """What an import statement does in these modules: the folder's own files come first."""
        if level or not any(map(self.holds, [name, *(f"{name}.{part}" for part in fromlist or ())])):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.name}.{name}", fromlist=fromlist or ["__name__"])
        return module if fromlist else sys.modules[f"{self.name}.{name.partition('.')[0]}"]

    def holds(self, name: str) -> bool:
        path = self.folder.joinpath(*name.split("."))
        if name.partition(".")[0] == "cnn_raw":
            return False
        if path == self.folder / self.entry.stem:  # the file may be named like a library that it uses
            return not is_installed(str(getattr(PathFinder.find_spec(name), "origin", "")))
        return path.with_name(f"{path.name}.py").is_file() or (path / "__init__.py").is_file()

    def is_current(self) -> bool:
        paths = [Path(str(spec.origin)) for spec in self.specs]
        return all(
            p.is_file() and p.read_bytes() == text_of(s) for p, s in zip(paths, self.specs, strict=True)
        )


PACKAGES: list[PrivatePackage] = []
REFERENCED: dict[tuple[ModuleType, str], object] = {}  # what each file.py:NAME or module:NAME has given


def load_file(path: Path, folder: Path | None = None) -> ModuleType:
    """Executes a file, once for each version of it. It may import from `folder`, by default its own."""
    if not path.is_file():
        raise UserError(f"there is no file {path}. Give your code as path/to/file.py:NAME")
    path = path.resolve()
    for package in PACKAGES:
        if package.entry == path and package.module and package.is_current():
            return package.module
    PACKAGES.append(package := PrivatePackage(folder.resolve() if folder else path.parent, path))
    sys.meta_path.insert(0, package)
    importlib.invalidate_caches()
    sys.path.append(str(package.folder))  # for what imports by other means, as importlib and pickle do
    try:
        package.module = importlib.import_module(package.entry_name)
    finally:
        sys.path.remove(str(package.folder))
    return package.module


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The lines of a traceback that lie in files of the user's, below the first line of ours."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame.filename.startswith(str(PACKAGE)) for frame in frames]
    referenced = {str(module.__file__) for module, _ in REFERENCED}
    return [
        frame
        for k, frame in enumerate(frames)
        if any(ours[:k]) and not ours[k] and Path(frame.filename).is_file()
        if frame.filename in referenced or not is_installed(frame.filename)
    ]


def users_traceback(error: Exception) -> str | None:
    """The user's own lines of an error's traceback, or None if it has none."""
    own = users_frames(error)
    if not (own or isinstance(error, SyntaxError)):
        return None
    lines = traceback.format_list(own) + traceback.format_exception_only(error)
    return "error in your code:\n" + "".join(lines).rstrip()
