"""The text of the code that is running. A file may have been edited since Python imported it."""

import ast
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

PACKAGE = Path(__file__).parents[1]
PRIVATE = "user_code_"  # starts the name of each package that user_code.py loads a user's folder as
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(STANDARD_LIBRARY)


def remember_text(spec: Any) -> None:
    """Notes a module's text on its spec, unless it is another library's."""
    origin = str(getattr(spec, "origin", ""))
    if origin.endswith(".py") and (spec.name.startswith(("cnn_raw", PRIVATE)) or not is_installed(origin)):
        with suppress(OSError):
            spec.text = Path(origin).read_bytes()


class RememberingFinder:
    """Finds modules as Python does, at an import or a reload, and remembers their text."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        remember_text(spec := PathFinder.find_spec(name, path, target))
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), RememberingFinder)
for _module in list(sys.modules.values()):  # the file that is importing cnn_raw is among them
    remember_text(vars(_module).get("__spec__") if type(_module) is ModuleType else None)


def text_of(spec: Any) -> bytes:
    """A module's text as it was imported; for one that has not been, as it is now."""
    return spec.text if hasattr(spec, "text") else Path(spec.origin).read_bytes()


def find(name: str) -> Any:
    """The spec of a module, or None. It imports nothing."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if "." not in name:
        return PathFinder.find_spec(name)
    places = getattr(find(name.rpartition(".")[0]), "submodule_search_locations", None)
    with suppress(KeyError):  # a folder with no __init__.py, inside one that has not been imported
        return PathFinder.find_spec(name, list(places)) if places else None
    return None


def package_files(*parts: str) -> dict[str, bytes]:
    """The files of these parts of cnn_raw, as "cnn_raw/nn/linear.py"."""
    files = {}
    for path in sorted(path for part in parts for path in (PACKAGE / part).rglob("*.py")):
        name = path.relative_to(PACKAGE.parent).as_posix()
        module = sys.modules.get(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
        files[name] = text_of(module.__spec__) if module else path.read_bytes()
    return files


def user_files(start: ModuleType) -> dict[str, bytes]:
    """The module's file, then each of the user's that it imports, wherever that lies and whenever it does so.

    Each is named as in a folder from which all of them can be imported, such as "models/blocks.py".
    """
    top = start.__name__.partition(".")[0]
    private = f"{top}." if top.startswith(PRIVATE) else ""
    files: dict[str, bytes] = {}
    waiting, seen = [start.__name__.removeprefix(private)], {"__main__"}
    while waiting:
        if (name := waiting.pop(0)) in seen or name.partition(".")[0] == "cnn_raw":
            continue
        seen.add(name)
        spec = find(private + name) or find(name)
        origin = str(getattr(spec, "origin", ""))
        if origin.endswith(".py") and (spec.name.partition(".")[0] == top or not is_installed(origin)):
            package = name.split(".")[: None if Path(origin).stem == "__init__" else -1]
            text = files["/".join([*package, Path(origin).name])] = text_of(spec)
            for used in [*imports(text, origin, package), *homes(sys.modules.get(spec.name)), name]:
                parts = used.removeprefix(private).split(".")
                waiting += [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    return files


def imports(text: bytes, origin: str, package: list[str]) -> Iterator[str]:
    """What each import statement may name, those inside functions too."""
    for node in ast.walk(ast.parse(text, origin)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)


def homes(module: ModuleType | None) -> Iterator[str]:
    """The modules that a module's globals come from, which shows what it got through importlib."""
    for value in list(vars(module).values()) if module else ():
        if type(value) is ModuleType:
            yield value.__name__
        elif isinstance(value, type | FunctionType) and value.__module__:
            yield value.__module__
