"""A run answers as it was trained, or is refused with the changed file named."""

import hashlib
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tiny

import cnn_raw
from cnn_raw import load_run, nn
from cnn_raw.__main__ import main
from cnn_raw.engine.build import made_up_images
from cnn_raw.errors import UserError
from cnn_raw.experiment.identity import identity
from cnn_raw.recipes import resolve

PIXELS = tiny.images(6, seed=3).images
HELPER = """
from cnn_raw import nn

class Bend(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return x * 2.0
"""
IDEA = """
import sys
from pathlib import Path
from cnn_raw import Recipe, nn
{at_top}

def net(classes):
    {inside}
    return nn.Sequential(nn.Flatten(), nn.Dense(5), Bend(), nn.Dense(classes))

RECIPE = Recipe(net, data="data.npz", epochs=1, layer_stats=False)
"""
SIBLING = "sys.path.insert(0, str(Path(__file__).parents[1]))\n"
IMPORTS = {  # the helper's file, and how the recipe imports it
    "beside": ("ideas/bends.py", "from bends import Bend", ""),
    "inside net": ("ideas/bends.py", "", "from bends import Bend"),
    "sibling folder": ("models/blocks.py", SIBLING + "from models.blocks import Bend", ""),
    "sibling, inside net": ("models/blocks.py", SIBLING, "from models import blocks; Bend = blocks.Bend"),
    "importlib": ("ideas/bends.py", "import importlib; Bend = importlib.import_module('bends').Bend", ""),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    tiny.write_npz("data.npz")
    yield
    forget_imports()


def forget_imports():
    """As a new process has."""
    for name in ("bends", "models", "models.blocks", "idea"):
        sys.modules.pop(name, None)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


def train(flags):
    return main(["train", *flags.split(), "--kernels", "plain", "--eager"])


def logits(run, **options):
    return load_run(run, kernels="plain", **options).logits(PIXELS)


@pytest.mark.parametrize("how", IMPORTS)
def test_a_run_keeps_a_helper_however_it_was_imported(how):
    file, at_top, inside = IMPORTS[how]
    write(file, HELPER)
    write("ideas/idea.py", IDEA.format(at_top=at_top, inside=inside))
    assert train("--recipe ideas/idea.py --out run") == 0
    trained = logits("run", recipe=resolve("ideas/idea.py"))
    write(file, HELPER.replace("2.0", "-2.0"))
    forget_imports()
    np.testing.assert_array_equal(logits("run", trust_code=True), trained)
    forget_imports()
    Path("ideas/idea.py").write_text(Path("ideas/idea.py").read_text() + "\n")
    with pytest.raises(UserError, match=f"{Path(file).name}.* changed.*allow_changed_code"):
        logits("run", recipe=resolve("ideas/idea.py"))


def test_the_code_that_ran_is_the_code_that_is_saved(tmp_path):
    sys.path.insert(0, str(tmp_path))
    write("idea.py", IDEA.format(at_top=HELPER, inside=""))
    idea = importlib.import_module("idea")
    edited = IDEA.format(at_top=HELPER.replace("2.0", "-3.0"), inside="")
    write("idea.py", edited)
    before = identity(idea.RECIPE, tiny.dataset())
    old = tiny.train(idea.RECIPE, "old", eager=True)
    new = tiny.train(importlib.reload(idea).RECIPE, "new", eager=True)
    assert Path("new/code/0/idea.py").read_text() == edited != Path("old/code/0/idea.py").read_text()
    assert identity(idea.RECIPE, tiny.dataset()) != before
    for run in (old, new):
        np.testing.assert_allclose(logits(run.path, trust_code=True), run.logits(PIXELS), atol=1e-6)


def test_harmless_edits_pass_and_a_resume_names_them(capsys):
    write("idea.py", IDEA.format(at_top=HELPER, inside=""))
    assert train("--recipe idea.py --out run") == train("--recipe idea.py --out long --epochs 2") == 0
    trained = logits("run", trust_code=True)
    reworded = IDEA.format(at_top=HELPER.replace("x * 2.0", "x + x"), inside="")
    write("idea.py", reworded.replace("(nn.Flatten()", "(nn.Dropout(0), nn.Flatten()"))
    np.testing.assert_allclose(logits("run", recipe=resolve("idea.py")), trained, atol=1e-5)
    assert train("--recipe idea.py --out run --resume --epochs 2") == 0
    assert "idea.py has changed" in capsys.readouterr().err
    assert tiny.rows(Path("run")) == tiny.rows(Path("long"))
    saved = load_run("run", trust_code=True, kernels="plain").info["recipe"]["model"]
    assert Path("run", saved.partition(":")[0]).read_text() == Path("idea.py").read_text()


def test_new_math_on_purpose_starts_the_choice_of_epoch_afresh():
    write("idea.py", IDEA.format(at_top=HELPER, inside=""))
    assert train("--recipe idea.py --out run --epochs 6 --learning_rate 0.01 --batch_size 8") == 0
    before = tiny.contents(Path("run"))
    write("idea.py", IDEA.format(at_top=HELPER.replace("x * 2.0", "x * 0.0"), inside=""))
    assert train("--recipe idea.py --out run --resume --epochs 7") == 2
    assert tiny.contents(Path("run")) == before
    assert train("--recipe idea.py --out run --resume --epochs 7 --allow_changed_code") == 0
    run = load_run("run", trust_code=True, kernels="plain")
    assert run.epoch == 7 and run.result["val_accuracy"] < max(row["val_accuracy"] for row in run.history)
    assert np.ptp(run.logits(PIXELS), axis=0).max() == 0


def test_an_edit_to_the_package_is_refused_by_every_command():
    """In a copy of the package, which is edited first while Python runs and then between two processes."""
    shutil.copytree(Path(cnn_raw.__file__).parent, "cnn_raw", ignore=shutil.ignore_patterns("__pycache__"))
    first = """
import pathlib, cnn_raw
recipe = cnn_raw.preset("raw").replace(data="data.npz", epochs=1, layer_stats=False)
file = pathlib.Path("cnn_raw/nn/activations.py")
file.write_text(file.read_text().replace("tf.nn.relu(x)", "tf.abs(x)"))
cnn_raw.fit(recipe, "run", kernels="plain", eager=True)
"""
    commands = ["evaluate run", "predict run data.npz", "report run", "export run --output model"]
    commands += ["train --resume --out run --epochs 2", "evaluate run --kernels plain --allow_changed_code"]
    second = f"from cnn_raw.__main__ import main; print([main(c.split()) for c in {commands}])"
    for code in (first, second):
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": "."}
        )
    assert done.stdout.endswith("[2, 2, 2, 2, 2, 0]\n"), done.stderr
    assert done.stderr.count("cnn_raw/nn/activations.py has changed") == 6
    assert json.loads(Path("run/result.json").read_text())["epochs"] == 1 and not Path("model").exists()


def test_a_change_that_is_in_no_file_is_refused(monkeypatch):
    tiny.train(tiny.RECIPE.replace(epochs=1), "run", eager=True)
    monkeypatch.setattr(tf.nn, "relu", tf.abs)
    with pytest.raises(UserError, match="none of its files has changed"):
        load_run("run", recipe=tiny.RECIPE)


def test_a_layer_that_is_random_in_inference_opens():
    class Noisy(nn.Layer):
        def __call__(self, x, *, training, seed=None):
            return x + 0.1 * tf.random.normal(tf.shape(x))

    recipe = tiny.RECIPE.replace(model=lambda k: nn.Sequential(Noisy(), tiny.linear(k)), epochs=1)
    tiny.train(recipe, "run", eager=True)
    assert load_run("run", recipe=recipe).epoch == 1


def test_a_copy_that_needs_a_teacher_says_so(monkeypatch):
    tiny.train(tiny.LINEAR.replace(epochs=1), "teacher", eager=True)
    teacher = "from cnn_raw import load_run\nTEACHER = load_run('teacher', trust_code=True)"
    write("idea.py", IDEA.format(at_top=HELPER + teacher, inside=""))
    assert train("--recipe idea.py --out run") == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pytest.raises(
        UserError, match=r"line \d+, `TEACHER = load_run.*no run in teacher.*build\(learner\)"
    ):
        load_run("../run", trust_code=True)


def test_a_trial_is_named_by_what_it_computes(monkeypatch):
    def name(at_top=HELPER, **changes):
        write("idea.py", IDEA.format(at_top=at_top, inside=""))
        return identity(resolve("idea.py").replace(split_seed=0, **changes), tiny.dataset())

    first = name()
    assert name(HELPER + "# A remark\nUNUSED = 1") == name(seed=5) == first
    assert name(precision="mixed_float16", rotation=5) == name(precision="mixed_float16", rotation=5)
    others = [
        name(HELPER.replace("2.0", "3.0")),
        name(optimizer="sgd"),
        name(schedule=lambda step, steps: 0.5),
    ]
    monkeypatch.setattr(cnn_raw.optim.Optimizer, "move", lambda self, w, direction, rate: w - direction)
    assert len({first, *others, name()}) == 5


def test_the_made_up_images_never_change():
    """Stored runs hold their answers to these."""
    images = [made_up_images(shape) for shape in ((28, 28, 1), (96, 80, 3), (224, 224, 3))]
    assert hashlib.sha256(b"".join(x.tobytes() for x in images)).hexdigest()[:16] == "c4170c3c7c1c5623"
