"""A recipe as JSON, and back. Code is saved as a reference, in one of four forms:

preset:raw                       that field of a built-in recipe
cnn_raw.optim:Adam               a public name of nn or optim
code/0/my_idea.py:RECIPE.model   a name in a user's file, of which the run keeps a copy; make.model is the
                                 model of the recipe that make(**settings) returns
python:net                       an object with no file, such as a notebook's function
"""

import functools
import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from cnn_raw import startup
from cnn_raw.errors import UserError
from cnn_raw.recipes import user_code
from cnn_raw.recipes.recipe import CODE, Recipe, make
from cnn_raw.recipes.references import PRESETS, follow, member, preset, preset_home, resolve
from cnn_raw.recipes.sources import PRIVATE, user_files
from cnn_raw.records.folder import RunFolder

LIBRARY = ("cnn_raw.nn", "cnn_raw.optim")


@dataclass(frozen=True)
class Unsaved:
    """Stands in for code that had no file."""

    field: str
    name: str

    def __call__(self, *args: object) -> NoReturn:
        raise UserError(
            f"this run's {self.field}, {self.name}, has no name in a file that can be imported, so the run "
            "has no copy of it. Pass it again: load_run(path, recipe=...), fit(recipe, path, resume=True) or "
            '--recipe. A recipe from resolve("file.py:make", ...) is copied'
        )


def save_recipe(recipe: Recipe, first_folder: int = 0) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The fields as JSON values, and the user's files by their place in the run folder."""
    fields = {name: value for name, value in vars(recipe).items() if name != "made"}
    if not isinstance(recipe.normalize, str):  # run.json holds its numbers elsewhere
        fields["normalize"] = recipe.normalize.state()["name"]
    files: dict[str, bytes] = {}
    folders: dict[ModuleType, str] = {}
    for field in CODE:
        value = fields[field]
        if value is None or isinstance(value, str):
            continue
        if reference := next((name for name, known in built_in(recipe, field) if known is value), None):
            fields[field] = reference
        elif home := next(((m, name) for m, name, known in users(recipe, field) if known is value), None):
            folder = folders.setdefault(home[0], f"code/{first_folder + len(folders)}")
            sources = user_files(home[0])
            files.update({f"{folder}/{name}": text for name, text in sources.items()})
            fields[field] = f"{folder}/{next(iter(sources))}:{home[1]}"
        else:
            fields[field] = "python:" + getattr(value, "__name__", type(value).__name__ + numbers_of(value))
    return json.loads(json.dumps(fields)), files


def numbers_of(code: object) -> str:
    """An object's settings, as "(momentum=0.9)", so that a resume can tell it from another of its class."""
    held = sorted(getattr(code, "__dict__", {}).items())
    return "(" + ", ".join(f"{k}={v}" for k, v in held if k[0] != "_" and isinstance(v, int | float)) + ")"


def without_folder(name: Any) -> Any:
    """code/0/my_idea.py becomes my_idea.py."""
    return re.sub(r"^code/\d+/", "", name) if isinstance(name, str) else name


def built_in(recipe: Recipe, field: str) -> Iterator[tuple[str, Any]]:
    for name in PRESETS:
        found = getattr(sys.modules.get(preset_home(name)), name.upper(), None)
        found = recipe.made.recipe if recipe.made and found is recipe.made.function else found
        if isinstance(found, Recipe):
            yield f"preset:{name}", getattr(found, field)
    for module in map(importlib.import_module, LIBRARY):
        yield from ((f"{module.__name__}:{name}", getattr(module, name)) for name in module.__all__)


def users(recipe: Recipe, field: str) -> Iterator[tuple[ModuleType, str, Any]]:
    """What users' files offer. The running script is left out: loading it would train again."""
    modules = [package.module for package in reversed(user_code.PACKAGES) if package.module]
    modules += [module for module, _ in user_code.REFERENCED if not module.__name__.startswith(PRIVATE)]
    value = getattr(recipe, field)
    for code in (value, getattr(value, "func", None)):  # the second is the function of a partial
        home = sys.modules.get(getattr(code, "__module__", None) or "")
        has_file = str(getattr(getattr(home, "__spec__", None), "origin", "")).endswith(".py")
        if home and has_file and home.__name__.split(".")[0] not in ("__main__", "cnn_raw"):
            modules.append(home)
    members = [(module, name, item) for module in modules for name, item in vars(module).items()]
    members += [(module, name, item) for (module, name), item in user_code.REFERENCED.items()]
    for module, name, item in members:
        item = recipe.made.recipe if recipe.made and item is recipe.made.function else item
        if isinstance(item, Recipe):
            yield module, f"{name}.{field}", getattr(item, field)
        else:
            yield module, name, item


def saved_recipe(folder: RunFolder, info: Mapping[str, Any], trust_code: bool) -> Recipe:
    """Executes nothing but this package, unless `trust_code` allows the run's own files."""
    fields = dict(info["recipe"])
    references = {field: fields[field].rpartition(":") for field in CODE if ":" in (fields.get(field) or "")}
    for source, _, _ in references.values():
        if source not in ("preset", "python", *LIBRARY) and not trust_code:
            raise UserError(
                f"opening this run executes the code in {folder.path / source}. "
                "If you trust it, add --trust_code (in Python, trust_code=True)"
            )
    folder.read_files(info, "code/")  # refuses a copy that is not what was trained

    @functools.cache  # the fields of one recipe may share their state
    def remake(function: Callable) -> Recipe:
        startup.import_tensorflow()
        from cnn_raw import pretrained

        with pretrained.recording(dict(info["pretrained"])):
            recipe = make(function, **fields["settings"])
        fields["made"] = recipe.made
        return recipe

    for field, (source, _, name) in references.items():
        try:
            fields[field] = load_code(field, source, name, folder.path, remake)
        except Exception as error:
            frames = user_code.users_frames(error)
            if not frames:
                raise
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise UserError(
                f"cannot open {folder.path}: its copy of your code needs something that is not here. "
                f"{frames[-1].filename}, line {frames[-1].lineno}, `{frames[-1].line}`, gives: {cause}. "
                "Open it from the folder where it was trained, with your own file as --recipe. What only "
                "training needs, such as a teacher, is best loaded in the step's build(learner)"
            ) from error
    return Recipe(**fields)


def load_code(field: str, source: str, name: str, folder: Path, remake: Callable[[Callable], Recipe]) -> Any:
    if source == "python":
        return Unsaved(field, name)
    if source in LIBRARY:
        return getattr(importlib.import_module(source), name)
    if source == "preset":
        holder: Any = follow(f"{preset_home(name)}:{name.upper()}") if name in PRESETS else preset(name)
    else:
        startup.import_tensorflow()
        module = user_code.load_file(folder / source, folder.joinpath(*Path(source).parts[:2]))
        if not name.endswith(f".{field}"):
            return member(module, name)
        holder = member(module, name.removesuffix(f".{field}"))
    return getattr(holder if hasattr(holder, field) else remake(holder), field)


def find_recipe(reference: str | None, resumed: Path | str | None, trust_code: bool) -> Recipe:
    """The recipe that `reference` names; with none, that of the `resumed` run, or else raw."""
    if reference or not resumed:
        return resolve(reference or "raw")
    folder = RunFolder(resumed)
    return saved_recipe(folder, folder.read_info(), trust_code)
