import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tiny

from cnn_raw import load_run
from cnn_raw.engine.inference import Classifier
from cnn_raw.errors import UserError
from cnn_raw.experiment import journal

BUSY = tiny.RECIPE.replace(shift=0.2, flip="alternating", resize=(0.75, 1), average=0.8, schedule="cosine")
BUSY = BUSY.replace(layer_stats=True)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tiny.train(BUSY, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken.path, tmp_path / "copy")


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 5), (signal.SIGTERM, 8), (signal.SIGINT, 11)])
def test_a_signal_saves_at_the_step_and_the_run_ends_the_same(unbroken, tmp_path, monkeypatch, number, step):
    handler = signal.getsignal(number)
    tiny.stop_at(step, number, BUSY, tmp_path, monkeypatch)
    assert signal.getsignal(number) is handler
    taken = []
    tiny.watch_steps(monkeypatch, lambda _, batch: taken.append(batch.x.shape[1]))
    assert tiny.outcome(tiny.train(None, tmp_path, resume=True, trust_code=True)) == tiny.outcome(unbroken)
    assert taken == ([6] * 6 + [8] * 6)[step:]


def test_a_kill_at_any_write_loses_nothing(tmp_path, monkeypatch):
    """The folder is copied as it stands before each rename, which is all that a kill can leave."""
    recipe, replace, states = tiny.LINEAR.replace(epochs=2, batch_size=27), Path.replace, []

    def copy_first(*paths):
        states.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(states))))
        return replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_first)
        expected = tiny.outcome(tiny.train(recipe, tmp_path / "run", eager=True))
    assert len(states) > 20
    for state in states:
        assert tiny.outcome(tiny.train(recipe, state, resume=True, eager=True)) == expected
        assert tiny.saved_steps(state) == [2, 4]
        assert not list(state.rglob("*.partial"))


def test_a_long_epoch_is_saved_on_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", -1)
    tiny.train(tiny.LINEAR.replace(epochs=1), tmp_path)
    assert tiny.saved_steps(tmp_path) == [3, 4]


@pytest.mark.parametrize("val_fraction", [0.25, 0])
def test_extending_equals_a_longer_run(tmp_path, val_fraction):
    recipe = tiny.RECIPE.replace(val_fraction=val_fraction, shift=0.1)
    tiny.train(recipe.replace(epochs=1), tmp_path / "a")
    extended = tiny.train(recipe, tmp_path / "a", resume=True)
    assert tiny.outcome(extended) == tiny.outcome(tiny.train(recipe, tmp_path / "b"))
    assert load_run(tmp_path / "a", recipe=recipe).recipe.epochs == 3


def test_patience_survives(tmp_path, monkeypatch):
    recipe = tiny.LINEAR.replace(epochs=20, patience=3, min_delta=100)
    tiny.stop_at(12, signal.SIGTERM, recipe, tmp_path, monkeypatch)
    assert len(tiny.train(recipe, tmp_path, resume=True).history) == 4
    assert len(tiny.train(recipe.replace(epochs=30), tmp_path, resume=True).history) == 4


def test_a_finished_run_is_not_tested_again(unbroken, copy, monkeypatch):
    monkeypatch.delattr(Classifier, "score")
    assert tiny.train(BUSY, copy, resume=True).result == unbroken.result


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer": "sgd"}, "optimizer adam, not sgd"),
        ({"model": tiny.linear}, "model"),
        ({"seed": 1}, "seed 0, not 1"),
        ({"batch_size": 8}, "batch_size 16, not 8"),
        ({"epochs": 2}, "past epoch 2"),
    ],
)
def test_another_recipe_is_refused_by_name(copy, change, named):
    before = tiny.contents(copy)
    with pytest.raises(UserError, match=named):
        tiny.train(BUSY.replace(**change), copy, resume=True)
    assert tiny.contents(copy) == before


def test_other_data_is_refused(copy):
    with pytest.raises(UserError, match="not what the run was trained on"):
        tiny.train(BUSY, copy, resume=True, dataset=tiny.dataset(73))


def test_another_width_is_refused_by_variable(tmp_path):
    def recipe(width):
        return tiny.RECIPE.replace(
            model=lambda k: tiny.nn.Sequential(tiny.nn.Conv2D(width), tiny.linear(k)), epochs=1
        )

    tiny.train(recipe(2), tmp_path)
    for reopen in (lambda r: tiny.train(r, tmp_path, resume=True), lambda r: load_run(tmp_path, recipe=r)):
        with pytest.raises(UserError, match=r"1 Conv2D/b: it has shape \[2\].*shape \[3\]"):
            reopen(recipe(3))


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_each_format_resumes_in_the_middle_of_an_epoch(version, tmp_path):
    """The first release of each format wrote both files. Format 1's run has grouped optimizers, a weight
    average and a last batch of 3; format 2's has a step with state, own metrics and an own setting."""
    here = Path(__file__).parent
    expected = json.loads((here / f"format_{version}_unbroken.json").read_text())
    folder = shutil.copytree(here / f"format_{version}_cut", tmp_path / "run")
    tiny.train(None, folder, resume=True, trust_code=True)
    assert tiny.rows(folder) == [pytest.approx(row, rel=1e-4) for row in expected["rows"]]
    logits = load_run(folder, trust_code=True, kernels="plain").logits(tiny.images(3, seed=9).images)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)


def test_a_kept_epoch_of_format_2_opens():
    here = Path(__file__).parent
    expected = json.loads((here / "format_2_unbroken.json").read_text())["first_epoch_logits"]
    run = load_run(here / "format_2_cut@1", trust_code=True, kernels="plain")
    np.testing.assert_allclose(run.logits(tiny.images(3, seed=9).images), expected, atol=1e-4)
