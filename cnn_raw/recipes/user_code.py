"""Loads a user's Python file, and gathers the files that a run must keep to load it again."""

import ast
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from cnn_raw.errors import UserError

# Each loaded module, with its text as it was then: the files may be edited before a run copies them.
LOADED: dict[ModuleType, dict[str, bytes]] = {}
MEMBERS: dict[tuple[ModuleType, str], object] = {}  # what each reference into them has given


def is_users(filename: str) -> bool:
    """Whether a file is part of the user code that this process has loaded."""
    path = Path(filename)
    return any(path == root(module) / name for module, files in LOADED.items() for name in files)


def users_traceback(error: Exception) -> str | None:
    """The user's own lines of an error's traceback, or None if it has none."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    if not (own or isinstance(error, SyntaxError)):
        return None
    lines = traceback.format_list(own) + traceback.format_exception_only(error)
    return "error in your code:\n" + "".join(lines).rstrip()


def root(module: ModuleType) -> Path:
    """The folder that the module's own imports start from."""
    path = Path(str(module.__file__))
    return path.parents[module.__name__.count(".") + (path.name == "__init__.py")]


def sources(module: ModuleType) -> dict[str, bytes]:
    """The module's file, then the files beside it that it imports, by path from `root`."""
    if module not in LOADED:
        LOADED[module] = gather(Path(str(module.__file__)), root(module), {})
    return LOADED[module]


def gather(path: Path, top: Path, found: dict[str, bytes]) -> dict[str, bytes]:
    name = path.relative_to(top)
    if name.as_posix() in found or name.parts[0] == "cnn_raw" or not path.is_file():
        return found
    found[name.as_posix()] = path.read_bytes()
    imports = [list(name.parent.parts)]
    for node in ast.walk(ast.parse(found[name.as_posix()], str(path))):
        if isinstance(node, ast.Import):
            imports += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = list(name.parts[: -node.level]) if node.level else []
            start += node.module.split(".") if node.module else []
            imports += [[*start, alias.name] for alias in node.names]
    for parts in imports:
        for depth in range(1, len(parts) + 1):
            gather(top.joinpath(*parts[:depth], "__init__.py"), top, found)
            gather(top.joinpath(*parts[: depth - 1], parts[depth - 1] + ".py"), top, found)
    return found


def load_file(path: Path, top: Path | None = None) -> ModuleType:
    """Executes a file, once for each version of it. It may import from `top`, by default its own folder."""
    if not path.is_file():
        raise UserError(f"there is no file {path}. Give your code as path/to/file.py:NAME")
    path = path.resolve()
    top = top.resolve() if top else path.parent
    files = gather(path, top, {})
    for module, text in LOADED.items():
        if module.__file__ == str(path) and text == files and "__loaded__" in vars(module):
            return module
    package = [*path.relative_to(top).parent.parts]
    spec = importlib.util.spec_from_file_location(".".join([*package, f"user_code_{len(LOADED)}"]), path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    LOADED[module] = files
    # Two runs may hold different versions of one helper file, so helpers never stay in sys.modules.
    helpers = {Path(name).parts[0].removesuffix(".py") for name in files}
    if not package:
        helpers.discard(path.stem)  # the file may be named like a library that it uses
    hidden = evict(helpers)
    sys.path.insert(0, str(top))
    caching, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # a cache can miss a quick edit
    try:
        exec(compile(next(iter(files.values())), path, "exec"), vars(module))
    finally:
        sys.dont_write_bytecode = caching
        sys.path.remove(str(top))
        evict(helpers)
        sys.modules.update(hidden)
    vars(module)["__loaded__"] = True
    return module


def evict(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in packages}
