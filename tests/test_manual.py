"""Runs what the README and docs/ show, each page from top to bottom in its own folder, scaled down.

A `python` block is executed, or saved if its first line is a comment that names a file; a `py` block is an
excerpt. Of a `sh` block, the commands of this package are run.
"""

import importlib
import inspect
import re
import runpy
import shlex
import shutil
import textwrap
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from cnn_raw import Recipe, cli
from cnn_raw.__main__ import main
from cnn_raw.data import load_dataset
from cnn_raw.data.readers import load
from cnn_raw.experiment.fit import DEFAULTS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:python3? -m cnn_raw[. ]|cnn-raw )(.*)")
MY_IDEA = """
from cnn_raw import nn, preset

def net(classes):
    return nn.Sequential(nn.Conv2D(8), nn.ReLU(), nn.MaxPool(4), nn.Flatten(), nn.Dense(classes))

RECIPE = preset("raw").replace(model=net)
"""
EXTRAS = {"onnx": ("tf2onnx", "onnxruntime"), "tflite": ("ai_edge_litert",)}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the pages expect a reader to have, and a folder of a few digits for each data name."""
    folder, digits = tmp_path_factory.mktemp("manual"), load_dataset("digits").train
    few = digits.subset(np.concatenate([np.flatnonzero(digits.labels == c)[:8] for c in range(10)]))
    for name in ("photos", "digits", *load.NAMED):
        for k, (image, label) in enumerate(zip(few.images[..., 0], few.labels, strict=True)):
            picture = Image.fromarray(image)
            if name == "photos" or name.startswith("cifar"):
                picture = picture.resize((32, 32)).convert("RGB")
            split = "" if name == "photos" else "train" if k % 4 else "test"
            (folder / name / split / str(label)).mkdir(parents=True, exist_ok=True)
            picture.save(folder / name / split / str(label) / f"{k}.png")
    picture.resize((300, 200)).save(folder / "photo.jpg")
    pixels, header = few.images.reshape(len(few), -1), ",".join(f"pixel{k}" for k in range(784))
    np.savetxt(
        folder / "train.csv", np.c_[few.labels, pixels], "%d", ",", header=f"label,{header}", comments=""
    )
    np.savetxt(folder / "test.csv", pixels, "%d", ",", header=header, comments="")
    np.savez(folder / "data.npz", x_train=few.images, y_train=few.labels)
    (folder / "my_idea.py").write_text(MY_IDEA)
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.fixture
def scaled_down(readers_files, tmp_path, monkeypatch):
    """No download, at most two epochs, and no compiling."""
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "work"))
    monkeypatch.setenv("CNN_RAW_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(load, "NAMED", {})  # so a name is read as a path
    monkeypatch.setattr(load, "DIGITS", Path("digits"))
    monkeypatch.setitem(DEFAULTS, "kernels", "plain")
    validate = Recipe.__post_init__

    def shortened(recipe):
        validate(recipe)
        vars(recipe).update(epochs=min(recipe.epochs, 2), min_steps=0)

    monkeypatch.setattr(Recipe, "__post_init__", shortened)


def blocks(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, textwrap.dedent(text)) for _, language, text in found]


def installed(text):
    """Whether this machine has the optional packages that a command or a block mentions."""
    return all(find_spec(module) for word, modules in EXTRAS.items() if word in text for module in modules)


def commands(script):
    """The arguments of each command of this package, and whether it runs on this machine with no network."""
    for line in re.split(r"\n|&&", script.replace("\\\n", " ")):
        if found := COMMAND.search(line.partition(" #")[0]):
            words = [word for word in shlex.split(found[1], comments=True) if word != "&"]
            needs_more = "TF_CONFIG" in script or "--device gpu" in line or "finetune" in line
            yield words, installed(line) and not needs_more


def cheaply(words):
    """A later flag overrides an earlier one."""
    plain = ["--kernels", "plain"] if words[0] in ("evaluate", "predict", "report", "compare") else []
    eager = ["--eager"] if words[0] in ("train", "compare") and "--replicas" not in words else []
    return [*words, *plain, *eager, *(["--seeds", "2"] if words[0] == "compare" else [])]


@each_page
def test_the_commands_and_code_of_a_page_run(page, scaled_down):
    namespace = {"__name__": "__main__"}
    for language, text in blocks(page):
        if language == "python" and (name := re.match(r"# (\S+\.py)\n", text)):
            Path(name[1]).write_text(text, encoding="utf-8")
        elif language == "python" and installed(text):
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "sh":
            for words, runnable in commands(text):
                if runnable:
                    assert main(cheaply(words)) == 0, shlex.join(words)
                else:
                    with mock.patch.object(cli, "run", lambda parser, _, argv: parser.parse_args(argv)):
                        main(words)


def test_the_manual_shows_every_command():
    scripts = [text for page in PAGES for language, text in blocks(page) if language == "sh"]
    shown = {words[0] for script in scripts for words, runnable in commands(script) if runnable}
    assert shown >= {"train", "evaluate", "predict", "describe", "report", "check", "compare", "export"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_and_scripts_of_a_page_exist(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    for path in re.findall(r"\b(?:scripts|examples)/[\w/.]*\w", text):
        assert (ROOT / path).exists(), path


def test_the_reference_is_that_of_the_code():
    """If not, run scripts/write_api.py."""
    script = runpy.run_path(str(ROOT / "scripts/write_api.py"))
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert reference == script["page"]()
    assert not re.findall(r".*` \|  \|$", reference, re.MULTILINE), "a public name has no docstring"
    for page in PAGES:
        for module, names in re.findall(r"^from (cnn_raw\S*) import (.*)", page.read_text("utf-8"), re.M):
            for name in names.split(", "):
                assert inspect.ismodule(getattr(importlib.import_module(module), name, inspect)) or (
                    f"| `{name}" in reference.partition(f"## {module}\n")[2].partition("\n## ")[0]
                ), f"{page.name} shows {name}"
