"""`compare`: paired runs, which are kept for as long as they are still true."""

import csv
import json
import re
from pathlib import Path

import pytest

import cnn_raw
from cnn_raw import compare, train
from cnn_raw.analysis import trials
from cnn_raw.analysis.comparison import plot_runs
from cnn_raw.errors import UserError
from cnn_raw.recipes import resolve

IDEA = """
from cnn_raw import nn, preset

def net(classes):
    return nn.Sequential(nn.AvgPool({pool}), nn.Flatten(), nn.Dense(classes))

A = preset("raw").replace(model=net, learning_rate=0.05, val_fraction=0, layer_stats=False)
B = A.replace(learning_rate=1e-6, val_fraction=0.5, seed=9)

def make(gain=1.0):
    def metrics(model, x, targets):
        return dict(size=gain + 0 * targets[:, 0])

    return A.replace(metrics=metrics, select="min:val_size")
"""
SMALL = "--data digits --limit 200 --epochs 1 --batch_size 25 --eager --seeds 2".split()  # noqa: SIM905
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
    kept = json.loads((comparison.trials["b"][1].path / "result.json").read_text())
    assert kept["weights_sha256"] == alone["weights_sha256"]
    assert comparison.values("b")[1] == alone["val_accuracy"]


def test_a_value_that_diverges_is_reported_and_the_others_go_on(trained, capsys):
    command = ["--recipe", "idea.py:A", "--vary", "learning-rate=0.01,1e38,0.1", *SMALL]
    assert compare.main(command) == 0
    assert [recipe.learning_rate for recipe in trained] == [0.01, 1e38, 0.1] * 2
    assert "learning_rate=1e38 diverged on 2 of 2 seeds" in capsys.readouterr().out


def rows_of_csv():
    with Path("runs/compare/comparison.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def pair():
    return {name: resolve(f"idea.py:{name}").replace(data="digits", limit=100, epochs=1) for name in "AB"}


@pytest.mark.parametrize("cut_off", [False, True], ids=["finished", "cut off"])
def test_a_trial_that_was_extended_is_left_alone_and_not_reused(cut_off, trained):
    before = trials.compare_recipes(pair(), 2, eager=True, quiet=True)
    path = before.trials["B"][0].path
    assert train.main(["--resume", "--out", str(path), "--epochs", "3", "--trust_code", "--quiet"]) == 0
    for name in ("result.json", trials.SEAL) if cut_off else ():
        (path / name).unlink()
    for expected in ([0], []):
        trained.clear()
        after = trials.compare_recipes(pair(), 2, eager=True, quiet=True)
        assert [recipe.seed for recipe in trained] == expected
        assert after.values("B", "val_loss").tolist() == before.values("B", "val_loss").tolist()
    assert len((path / "metrics.jsonl").read_text().splitlines()) == 3


def test_an_own_setting_varies_an_own_metric_judges_and_the_test_set_is_scored_on_request(trained, capsys):
    command = ["--recipe", "idea.py:make", "--vary", "gain=3,1.5", *SMALL]
    assert compare.main(command) == 0
    assert "gain=1.5 is better than gain=3, by 1.500 in validation size" in capsys.readouterr().out
    assert not any(key.startswith("test") for key in rows_of_csv()[0])

    assert compare.main([*command, "--test"]) == 0
    assert "test size" in capsys.readouterr().out
    rows = rows_of_csv()
    assert [(row["gain"], row["seed"], row["test_size"]) for row in rows] == [
        (gain, seed, gain) for gain in ("3.0", "1.5") for seed in "01"
    ]
    for row in rows:
        result = json.loads(Path("runs/compare", row["run"], "result.json").read_text())
        assert float(row["test_accuracy"]) == result["test_accuracy"]
    assert Path("runs/compare/curves.pdf").read_bytes().startswith(b"%PDF")

    trained.clear()
    with Path("runs/compare/comparison.tex").open("a") as table:
        table.write("% my own remark")
    assert compare.main([*command, "--seeds", "3"]) == 2
    assert "comparison.tex" in capsys.readouterr().err and not trained


@pytest.mark.parametrize("name", ["comparison.csv", "comparison.md", "comparison.pdf", "curves.png"])
def test_a_users_file_is_never_replaced(name, trained, capsys):
    Path(name).write_text("recipe,seed\n")
    assert compare.main([*PAIR, "--out", "."]) == 2
    assert name in capsys.readouterr().err and Path(name).read_text() == "recipe,seed\n" and not trained


def test_any_runs_are_drawn_together(odd_run, digits_run, tmp_path):
    assert compare.main(["--plot", str(odd_run.path), str(digits_run.path), "--out", str(tmp_path)]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["curves.pdf", "curves.png"]
    with pytest.raises(UserError, match="no run in"):
        plot_runs([tmp_path], tmp_path / "curves.png")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "nothing to compare"),
        ("--recipe raw --recipe raw", "nothing to compare"),
        ("--vary l2=0,1 --seeds 1", "--seeds 2"),
        ("--vary l2=0", "two values"),
        ("--vary width=1,2", "a recipe field"),
        ("--plot a b --seeds 2 --epochs 3", "no flag but --out"),
        ("--vary l2=0,1 --vary l2=2,3", "twice"),
        ("--vary l2=0,much", "l2 must be"),
        ("--vary val_fraction=0.1,0.2", "cannot vary"),
    ],
)
def test_a_mistake_gets_one_line_and_trains_nothing(flags, words, trained, capsys):
    assert compare.main(flags.split()) == 2
    error = capsys.readouterr().err
    assert words in error and error.count("\n") == 1 and not trained
