"""`compare`: paired runs, which are kept for as long as they are still true."""

import json
import re

import pytest

import cnn_raw
from cnn_raw import compare, nn, preset
from cnn_raw.analysis import trials
from cnn_raw.recipes import resolve

IDEA = """
from cnn_raw import nn, preset

def net(classes):
    return nn.Sequential(nn.AvgPool({pool}), nn.Flatten(), nn.Dense(classes))

A = preset("raw").replace(model=net, learning_rate=0.05, val_fraction=0, layer_stats=False)
B = A.replace(learning_rate=1e-6, val_fraction=0.5, seed=9)
"""
SMALL = [
    "--data",
    "digits",
    "--limit",
    "200",
    "--epochs",
    "1",
    "--batch_size",
    "25",
    "--eager",
    "--seeds",
    "2",
]
PAIR = ["--recipe", "idea.py:A", "--recipe", "idea.py:B", *SMALL]


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Works in a folder that holds idea.py. Lists the recipe of each training that starts."""
    (tmp_path / "idea.py").write_text(IDEA.format(pool=2))
    monkeypatch.chdir(tmp_path)
    recipes, fit = [], cnn_raw.fit

    def noted(recipe, *args, **options):
        recipes.append(recipe)
        return fit(recipe, *args, **options)

    monkeypatch.setattr(cnn_raw, "fit", noted, raising=False)
    return recipes


def test_runs_are_paired_kept_and_trained_afresh_after_an_edit(trained, tmp_path, capsys):
    assert compare.main([*PAIR, "--seeds", "3"]) == 0
    first = capsys.readouterr().out
    assert "idea.py:B is worse than idea.py:A" in first
    assert [recipe.seed for recipe in trained] == [0, 0, 1, 1, 2, 2]
    infos = [json.loads(path.read_text()) for path in tmp_path.glob("runs/compare/*/*/run.json")]
    assert len(infos) == 6 and len({info["fingerprint"] for info in infos}) == 1
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/compare/*A-*/*/result.json")]
    assert [result["test_accuracy"] for result in results] == [None] * 3
    assert re.search(rf"idea.py:A +{sum(result['val_accuracy'] for result in results) / 3:.2%}", first)
    assert (tmp_path / "runs/compare/comparison.png").exists()

    trained.clear()
    assert compare.main([*PAIR, "--seeds", "4"]) == 0
    assert [recipe.seed for recipe in trained] == [3, 3]

    trained.clear()
    (tmp_path / "idea.py").write_text(IDEA.format(pool=4))
    assert compare.main(PAIR) == 0
    assert len(trained) == 4


def test_a_later_seed_equals_the_same_run_alone(trained):
    first = resolve("idea.py:A").replace(data="digits", limit=200, epochs=1, batch_size=25, shift=0.1)
    recipes = {"a": first, "b": first.replace(learning_rate=0.01)}
    comparison = trials.compare_recipes(recipes, 2, kernels="plain", quiet=True)
    alone = cnn_raw.fit(trained[-1], "alone", kernels="plain", quiet=True).result
    kept = json.loads((comparison.folders["b"] / "seed_1" / "result.json").read_text())
    assert kept["weights_sha256"] == alone["weights_sha256"]
    assert comparison.accuracy["b"][1] == alone["val_accuracy"]


def test_a_value_that_diverges_is_reported_and_the_others_go_on(trained, capsys):
    command = ["--recipe", "idea.py:A", "--vary", "learning-rate=0.01,1e38,0.1", *SMALL]
    assert compare.main(command) == 0
    assert [recipe.learning_rate for recipe in trained] == [0.01, 1e38, 0.1] * 2
    assert "learning_rate=1e38 diverged on 2 of 2 seeds" in capsys.readouterr().out


def test_a_runs_identity_follows_its_settings_data_and_code(tmp_path, monkeypatch):
    (formula := tmp_path / "nn" / "linear.py").parent.mkdir()
    formula.write_text("y = x")
    monkeypatch.setattr(cnn_raw, "__file__", str(tmp_path / "__init__.py"))
    raw, digits = preset("raw"), cnn_raw.data.load_dataset("digits")
    known = trials.identity(raw, digits, {})
    assert trials.identity(raw.replace(seed=5), digits, {}) == known
    cell = raw.replace(model=lambda classes: nn.Dense(classes))
    others = [
        trials.identity(raw.replace(l2=0.1), digits, {}),
        trials.identity(raw, trials.load_splits(raw, digits), {}),
        trials.identity(raw, digits, {"kernels": "plain"}),
        trials.identity(cell, digits, {}),
        trials.identity(cell, digits, {}),
    ]
    formula.write_text("y = 2 * x")
    assert len({known, *others, trials.identity(raw, digits, {})}) == 7


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "nothing to compare"),
        ("--recipe raw --recipe raw", "nothing to compare"),
        ("--vary l2=0,1 --seeds 1", "--seeds 2"),
        ("--vary l2=0", "two values"),
        ("--vary width=1,2", "a recipe field"),
        ("--vary l2=0,1 --vary l2=2,3", "twice"),
        ("--vary l2=0,much", "l2 must be"),
        ("--vary val_fraction=0.1,0.2", "cannot vary"),
    ],
)
def test_a_mistake_gets_one_line_and_trains_nothing(flags, words, trained, capsys):
    assert compare.main(flags.split()) == 2
    error = capsys.readouterr().err
    assert words in error and error.count("\n") == 1 and not trained
