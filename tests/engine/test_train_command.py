import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from cnn_raw import fit, load_run, optim, preset
from cnn_raw.errors import UserError
from cnn_raw.recipes.references import FIXED_PRESETS
from cnn_raw.recipes.saving import save_recipe
from cnn_raw.train import main

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
IDEA = """
from pathlib import Path

from cnn_raw import preset
from cnn_raw.nn import Dense, Flatten, Layer, Sequential
from gains import GAIN

Path("executed").touch()


class Gain(Layer):
    def __call__(self, x, *, training, seed=None):
        return GAIN * x


RECIPE = preset("raw").replace(model=lambda k: Sequential(Gain(), Flatten(), Dense(k)))
RECIPE = RECIPE.replace(data="data.npz", epochs=1)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_npz("data.npz")
    Path("idea.py").write_text(IDEA)
    Path("gains.py").write_text("GAIN = 2")


def train(flags):
    return main([*flags.split(), "--kernels", "plain"])


def sha256(folder):
    return json.loads(Path(folder, "result.json").read_text())["weights_sha256"]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=ENVIRONMENT)


def test_training_needs_no_keras_and_makes_no_noise():
    flags = ["--data", "data.npz", "--epochs", "1", "--tensorboard", "--kernels", "plain"]
    done = python(
        f"import sys; sys.modules['keras'] = None; from cnn_raw.train import main; exit(main({flags}))"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "test accuracy" in done.stdout


def test_a_late_start_keeps_the_fast_kernels_and_hides_no_nan():
    done = python(
        """
import os
os.environ.pop("XLA_FLAGS", None)
import numpy as np, tensorflow as tf
tf.config.experimental.enable_op_determinism()
tf.function(tf.abs, jit_compile=True)(1.0)
import cnn_raw
from cnn_raw.engine.devices import choose_machine
recipe = cnn_raw.preset("raw").replace(data="data.npz", epochs=1, tensorboard=True)
run = cnn_raw.fit(recipe, "late", quiet=True)
print(run.info["kernels"])
larger = choose_machine().compile(lambda x: tf.maximum(x, tf.reverse(x, [1, 2])), accelerate=True)
print(np.isnan(larger(tf.where([[[True]], [[False]]], np.nan, tf.ones([2, 2, 2, 16])))).all())
"""
    )
    assert done.stdout.split() == ["fast", "True"], done.stderr


def test_help_and_bad_flags_do_not_import_tensorflow():
    calls = (
        "main(['--help']), main(['--epochs', '0']), main(['--resume', '--out', 'x']), main(['--recipe', 'x'])"
    )
    done = python(f"import sys; from cnn_raw.train import main; print({calls}, 'tensorflow' in sys.modules)")
    assert done.stdout.endswith("0 2 2 2 False\n")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--epoch 3", "did you mean --epochs"),
        ("--learning_rate nan", "above 0"),
        ("--flip sideways", "one of"),
        ("--device tpu", "auto, cpu"),
        ("--recipe idea.py:OTHER", "Its recipes: RECIPE"),
        ("--recipe none.py:RECIPE", "no file none.py"),
        ("--data none.csv", "none.csv"),
        ("--data data.npz --out idea.py", "is a file"),
        ("--data data.npz --out idea.py/run", "idea.py/run"),
        ("--resume", "--out"),
        ("--resume --out none", "no run in none"),
        ("--data data.npz --learning_rate 1e9 --batch_size 8 --out run", "diverged at step"),
    ],
)
def test_a_mistake_is_one_line(capsys, flags, named):
    assert train(flags) == 2
    error = capsys.readouterr().err
    assert named in error and error.count("\n") == 1
    assert not list(Path().glob("runs/*"))


def test_the_same_command_twice_makes_two_equal_runs():
    assert [train("--recipe idea.py --flip false --batch-size 32") for _ in range(2)] == [0, 0]
    a, b = Path("runs").iterdir()
    assert sha256(a) == sha256(b)


def test_a_run_keeps_its_code_and_executes_it_only_on_trust(capsys, monkeypatch):
    assert train("--recipe idea.py:RECIPE --out long --epochs 3 --seed 4") == 0
    assert train("--recipe idea.py:RECIPE --out run --seed 4") == 0
    assert train("--recipe idea.py:RECIPE --out run --resume --epochs 2") == 0
    Path("gains.py").write_text("GAIN = 3")
    assert train("--recipe idea.py:RECIPE --out run --resume --epochs 3") == 2
    assert "gains.py has changed" in capsys.readouterr().err
    for name in ("idea.py", "gains.py"):
        Path(name).unlink()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert train("--resume --out ../run --epochs 3") == 2
    with pytest.raises(UserError, match="--trust_code"):
        load_run("../run")
    assert not Path("executed").exists()
    assert train("--resume --out ../run --epochs 3 --trust_code") == 0
    assert sha256("../run") == sha256("../long")


@pytest.mark.parametrize("flags", ["", "--eager"])
def test_an_error_in_a_users_layer_shows_their_line(capsys, flags):
    Path("idea.py").write_text(IDEA.replace("GAIN * x", "x @ x[0, 0] if training else x"))
    assert train(f"--recipe idea.py --out run {flags}") == 2
    error = capsys.readouterr().err
    assert 'idea.py", line 13' in error and "x @ x[0, 0]" in error and "cnn_raw/" not in error
    Path("idea.py").write_text(IDEA)
    assert train("--recipe idea.py --out run") == 0  # the failed start left nothing in the way


def test_data_that_has_moved_is_found_again(capsys):
    assert train("--recipe idea.py --out run") == 0
    Path("data.npz").rename("moved.npz")
    assert train("--resume --out run --trust_code") == 2
    assert "new place as --data" in capsys.readouterr().err
    assert train("--resume --out run --trust_code --data moved.npz --epochs 2") == 0
    run = load_run("run", trust_code=True)
    assert run.dataset().fingerprint() == run.dataset("moved.npz").fingerprint() == run.info["fingerprint"]


def test_a_recipe_under_a_dotted_name_is_saved():
    Path("idea.py").write_text(IDEA + "class Ideas: first = RECIPE\ndel RECIPE")
    assert train("--recipe idea.py:Ideas.first --out run") == 0
    assert load_run("run", trust_code=True).info["recipe"]["model"] == "code/0/idea.py:Ideas.first.model"


@pytest.mark.skipif(sys.platform != "linux", reason="the script forks")
def test_real_kills_and_two_workers():
    command = [sys.executable, ROOT / "scripts/faults.py", "--kernels", "plain", "--kills", "2", "--only"]
    done = subprocess.run([*command, "kills", "workers"], capture_output=True, text=True, env=ENVIRONMENT)
    assert done.stdout == "kills: 2 of 2 right\nworkers: 4 of 4 right\n", done.stderr


def test_a_notebooks_recipe_reopens_when_it_is_given_again():
    cell = {"__name__": "__main__", "tiny": tiny}
    exec("def net(classes): return tiny.linear(classes)", cell)
    recipe = preset("raw").replace(model=cell["net"], optimizer=optim.SGD(0.5), data="data.npz", epochs=1)
    run = fit(recipe, "run", kernels="plain")
    for reopen in (lambda: load_run("run"), lambda: fit(out="run", resume=True)):
        with pytest.raises(UserError, match=r"model, net.*recipe=\.\.\."):
            reopen()
    pixels = tiny.images(4).images
    assert (load_run("run", recipe=recipe, kernels="plain").predict(pixels) == run.predict(pixels)).all()
    assert len(fit(recipe.replace(epochs=2), "run", resume=True).history) == 2


@pytest.mark.parametrize("name", FIXED_PRESETS)
def test_a_built_in_recipe_needs_no_trust(name):
    fields, files = save_recipe(preset(name).replace(schedule=optim.cosine))
    assert not files and "python:" not in json.dumps(fields)
