"""Starting from another run: what is copied, and which images then count as held out."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tiny

from cnn_raw import load_run, nn
from cnn_raw.analysis.evaluation import evaluate_run
from cnn_raw.data import Split
from cnn_raw.errors import UserError
from cnn_raw.experiment.leaks import unseen_split_seed

PIXELS = tiny.images(9, seed=3).images


def chain(classes, second=nn.Conv2D, before_head=()):
    convolutions = nn.Conv2D(4), nn.ReLU(), second(4), nn.ReLU(), nn.Conv2D(4)
    return nn.Sequential(*convolutions, *before_head, nn.GlobalAvgPool(), nn.Dense(classes))


RECIPE = tiny.RECIPE.replace(model=chain, epochs=1, normalize="standard")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.train(RECIPE, tmp_path_factory.mktemp("source"), eager=True)


def started(source, out, dataset=None, **changes):
    """A run that starts from `source`, and does not move."""
    recipe = RECIPE.replace(init_from=source.path, learning_rate=1e-12, **changes)
    return tiny.train(recipe, out, eager=True, dataset=dataset or tiny.dataset())


class Masked(nn.Conv2D):
    def build(self, x, rng):
        super().build(x, rng)
        self.mask = tf.Variable(tf.ones_like(self.w), trainable=False, name="mask")


class TwoHeads(nn.Layer):
    def __init__(self, classes):
        self.main, self.second = chain(classes), tiny.linear(classes)

    def build(self, x, rng):
        self.main.build(x, rng)
        self.second.build(x, rng)

    def __call__(self, x, *, training, seed=None):
        return self.main(x, training=training) + 0 * self.second(x, training=training)


CHANGES = {  # the model, and what starts afresh
    "a subclass with a mask": (lambda k: chain(k, second=Masked), "3 Masked/mask"),
    "a wrapped layer": (lambda k: chain(k, second=lambda n: nn.Frozen(nn.Conv2D(n))), None),
    "moved layers": (lambda k: nn.Sequential(nn.Dropout(0), *chain(k).layers), None),
    "an added layer": (lambda k: chain(k, before_head=[nn.LayerScale(1.0)]), "6 LayerScale/"),
    "an added head": (TwoHeads, "2.2 Dense/w"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_weights_survive_a_change_of_the_math(source, tmp_path, capsys, change):
    model, fresh = CHANGES[change]
    run = started(source, tmp_path, model=model)
    np.testing.assert_allclose(run.logits(PIXELS), source.logits(PIXELS), atol=1e-5)
    said = capsys.readouterr().err
    assert "copied 8 variables" in said and (fresh in said if fresh else "afresh" not in said)


def test_an_ambiguous_match_is_refused(source, tmp_path):
    with pytest.raises(UserError, match="ambiguous.*Conv2D"):
        started(source, tmp_path, model=lambda k: chain(k, before_head=[nn.Conv2D(4)]))


def test_classes_are_matched_by_name_and_the_normalizer_comes_along(source, tmp_path):
    data = tiny.dataset()
    train = Split(data.train.images // 2, (data.train.labels + 1) % 3)
    other = dataclasses.replace(data, train=train, class_names=("c", "a", "b"))
    run = started(source, tmp_path, other, normalize="minmax")
    np.testing.assert_allclose(run.logits(PIXELS), source.logits(PIXELS)[:, [2, 0, 1]], atol=1e-5)
    resumed = RECIPE.replace(init_from=source.path, learning_rate=1e-12, normalize="minmax", epochs=2)
    assert len(tiny.train(resumed, tmp_path, resume=True, dataset=other).history) == 2


def test_a_head_for_other_classes_starts_afresh(source, tmp_path, capsys):
    started(source, tmp_path, dataclasses.replace(tiny.dataset(), class_names=("x", "y", "z")))
    assert "7 Dense/b, 7 Dense/w start afresh" in capsys.readouterr().err


@pytest.mark.parametrize("change", [{"seed": 1}, {"split_seed": 1}, {"val_fraction": 0.5}])
def test_validation_never_holds_what_an_earlier_run_learned(source, tmp_path, change):
    second = started(source, tmp_path / "second", **change)
    third = started(second, tmp_path / "third", seed=2)
    for run, earlier in ((second, [source]), (third, [source, second])):
        learned = np.concatenate([r.dataset().train.hashes() for r in earlier])
        assert not run.dataset().val or not np.isin(run.dataset().val.hashes(), learned).any()
    assert second.dataset().val


def test_a_run_that_learned_every_image_leaves_no_validation(tmp_path, capsys):
    data = tiny.write_npz(tmp_path / "data.npz")
    source = tiny.train(RECIPE.replace(data=data, val_fraction=0), tmp_path / "a", dataset=None, eager=True)
    recipe = RECIPE.replace(data=data, init_from=source.path, limit=30, image_size=6)
    run = tiny.train(recipe, tmp_path / "b", dataset=None, eager=True)
    assert run.result["val_accuracy"] is None and "there is no validation" in capsys.readouterr().err
    with pytest.raises(UserError, match="trained on some of the validation images"):
        unseen_split_seed([RECIPE, recipe.replace(image_size=None)], tiny.dataset())


def test_evaluate_counts_the_images_of_an_earlier_run(source, tmp_path):
    data = tiny.dataset()
    swapped = dataclasses.replace(data, train=tiny.images(30, seed=7), test=data.train)
    run = started(source, tmp_path, swapped)
    assert run.result["test_images_trained_on"] == 54
    assert "trained on 54 of them" in evaluate_run(run).subject
    assert load_run(tmp_path, recipe=RECIPE).result == run.result


def test_train_counts_test_images_that_copy_training_images(tmp_path, capsys):
    data = dataclasses.replace(tiny.dataset(), test=tiny.images(72).subset(range(10)))
    tiny.train(tiny.LINEAR.replace(val_fraction=0, epochs=1), tmp_path, dataset=data, eager=True, quiet=False)
    said = capsys.readouterr()
    assert "10 of the 10 test images" in said.err and "were trained on 10 of these images" in said.out


def test_a_variable_added_among_unnamed_ones_is_ambiguous(tmp_path):
    def model(count):
        class Unnamed(nn.Layer):
            def build(self, x, rng):
                self.gains = [tf.Variable(1.0) for _ in range(count)]

            def __call__(self, x, *, training, seed=None):
                return x * self.gains[-1]

        return lambda k: nn.Sequential(Unnamed(), tiny.linear(k))

    source = tiny.train(RECIPE.replace(model=model(2)), tmp_path / "a", eager=True)
    with pytest.raises(UserError, match="ambiguous: 1 Unnamed has 3 variables named Variable"):
        started(source, tmp_path / "b", model=model(3))
