"""`evaluate`: the figures of training again, on the split that it says."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from cnn_raw import evaluate
from cnn_raw.analysis.evaluation import evaluate_run
from cnn_raw.errors import UserError


def test_the_scores_are_those_that_training_recorded(digits_run):
    assert evaluate_run(digits_run).scores.accuracy.value == pytest.approx(digits_run.result["test_accuracy"])
    best = digits_run.history[digits_run.result["best_epoch"] - 1]
    val = evaluate_run(digits_run, split="val")
    assert (val.scores.accuracy.value, val.loss) == pytest.approx(
        (best["val_accuracy"], best["val_loss"]), 1e-4
    )


def test_test_time_augmentation_stands_beside_the_one_view_figure(digits_run):
    test, evaluation = digits_run.dataset().test, evaluate_run(digits_run, tta=True)
    assert evaluation.tta_accuracy.value == np.mean(
        digits_run.predict(test, tta=True).argmax(1) == test.labels
    )
    assert f"{digits_run.result['test_accuracy']:.2%}" in evaluation.headline()[0]
    assert f"{evaluation.tta_accuracy.value:.2%}" in evaluation.headline()[1]


def test_without_a_test_set_it_scores_validation_and_says_so(odd_run):
    text = str(evaluate_run(odd_run))
    assert "10 validation images" in text and "no test set" in text
    assert all(name in text for name in odd_run.class_names)
    with pytest.raises(UserError, match="no test split.*--split val"):
        evaluate_run(odd_run, split="test")


def test_other_data_is_scored_whole_and_its_classes_are_matched_by_name(odd_run, tmp_path):
    for name in odd_run.class_names[-2:]:
        shutil.copytree(Path(odd_run.recipe.data, name), tmp_path / name)
    assert evaluate_run(odd_run, tmp_path).scores.support.tolist() == [0, 0, 0, 10, 10]
    (tmp_path / name).rename(tmp_path / "stranger")
    with pytest.raises(UserError, match="stranger"):
        evaluate_run(odd_run, tmp_path)


def test_training_images_in_other_data_are_counted(odd_run, tmp_path):
    name = odd_run.class_names[0]
    shutil.copytree(Path(odd_run.recipe.data, name), tmp_path / name)
    subject = evaluate_run(odd_run, tmp_path).subject
    assert subject.startswith("10 images") and "was trained on 8 of them" in subject
    assert "was trained on" not in evaluate_run(odd_run).subject


@pytest.mark.parametrize("source", ["gone", "cifar10"])
def test_other_data_is_scored_without_the_runs_own_and_nothing_is_fetched(
    odd_run, tmp_path, monkeypatch, source
):
    name = odd_run.class_names[0]
    shutil.copytree(Path(odd_run.recipe.data, name), tmp_path / "other" / name)
    monkeypatch.setenv("CNN_RAW_DATA", str(tmp_path / "empty"))
    monkeypatch.setattr("cnn_raw.data.readers.load.fetch", lambda *_: pytest.fail("it began a download"))
    moved = dataclasses.replace(odd_run, recipe=odd_run.recipe.replace(data=source), own_data=None)
    assert "was trained on 8 of them" in evaluate_run(moved, tmp_path / "other").subject


def test_naming_the_runs_own_data_does_not_score_its_training_images(odd_run, tmp_path):
    shutil.copytree(odd_run.recipe.data, tmp_path / "moved")
    moved = evaluate_run(odd_run, tmp_path / "moved")
    np.testing.assert_array_equal(moved.split.images, odd_run.dataset().val.images)


def test_a_folder_that_is_no_run_gets_one_line(tmp_path, capsys):
    assert evaluate.main([str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("\n") == 1
