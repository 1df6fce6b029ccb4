"""Own metrics, the choice of epoch, steps with state, own settings, and mistakes in a model."""

import inspect
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cnn_raw
from cnn_raw import load_run, nn, optim
from cnn_raw.__main__ import main
from cnn_raw.engine.loop import Trainer
from cnn_raw.errors import UserError
from cnn_raw.recipes import resolve
from cnn_raw.recipes.recipe import make

PIXELS = tiny.images(6, seed=3).images


class Steered:
    """Has a head of its own on a middle layer, a number of its own, and state that each epoch changes."""

    def build(self, learner):
        self.head = tf.Variable(tf.zeros((4, 3)), name="head")
        self.share = tf.Variable(1.0, trainable=False, name="share")

    def __call__(self, learner, x, targets, rate, seed):
        with tf.GradientTape() as tape:
            logits, outputs = learner.activations(x, seed)
            middle = learner.loss(outputs["6 GlobalAvgPool"] @ self.head, targets)
            loss = learner.loss(logits, targets) + self.share * middle
        learner.update(learner.gradients(tape, loss), rate)
        return loss, logits, {"middle": middle, "images": x.shape[0], "share": self.share}

    def after_epoch(self, learner, row):
        self.share.assign(0.5 ** row["epoch"])
        row["head_norm"] = tf.norm(self.head)
        row["distance"] = abs(row["epoch"] - 2)


def metrics(model, x, targets):
    with tf.GradientTape() as tape:
        tape.watch(x)
        losses = nn.cross_entropy(model(x, training=False), targets)
    return {"entropy": losses, "slope": tf.reduce_mean(tf.abs(tape.gradient(losses, x))), "nan": np.nan}


RECIPE = tiny.RECIPE.replace(step=Steered(), metrics=metrics, select="min:distance", epochs=4, keep_every=3)
RECIPE = RECIPE.replace(tensorboard=True, average=0.5)


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    return tiny.train(RECIPE, tmp_path_factory.mktemp("steered"))


def test_own_numbers_are_recorded_like_ours(steered):
    rows, result = steered.history, steered.result
    assert [row["train_share"] for row in rows] == [1, 0.5, 0.25, 0.125]
    assert rows[0]["train_images"] == pytest.approx((3 * 16 * 16 + 6 * 6) / 54)
    assert rows[-1]["head_norm"] > rows[0]["head_norm"] > 0 and rows[0]["val_nan"] is None
    assert [row["val_entropy"] for row in rows] == pytest.approx([row["val_loss"] for row in rows], rel=1e-5)
    assert result["test_entropy"] == pytest.approx(
        steered.classifier.score(steered.dataset().test).loss, rel=1e-5
    )
    events = EventAccumulator(str(steered.path / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("val_slope")] == pytest.approx([row["val_slope"] for row in rows])


def test_the_loss_is_recorded_within_an_epoch(steered):
    first = steered.losses[:4]
    assert [row["epoch"] for row in first] == [0.25, 0.5, 0.75, 1]
    mean = np.average([row["train_loss"] for row in first], weights=[16, 16, 16, 6])
    assert mean == pytest.approx(steered.history[0]["train_loss"])


def test_each_kept_epoch_opens_as_it_was_scored(steered):
    assert steered.result["best_epoch"] == 2
    for name, epoch in (("", 2), ("@2", 2), ("@3", 3), ("@last", 4)):
        run = load_run(f"{steered.path}{name}", recipe=RECIPE, kernels="plain")
        assert run.epoch == epoch
        assert run.classifier.score(steered.dataset().val).loss == steered.history[epoch - 1]["val_loss"]
    assert not tiny.values(load_run(f"{steered.path}@0", recipe=RECIPE).model)["7 Dense/b"].any()
    with pytest.raises(UserError, match="has not kept epoch 1; it has 0, 2, 3, 4"):
        load_run(f"{steered.path}@1", recipe=RECIPE)


def test_a_path_that_exists_wins(tmp_path):
    for name, epochs in (("run", 2), ("run@last", 1)):
        tiny.train(tiny.LINEAR.replace(epochs=epochs), tmp_path / name, eager=True)
    assert load_run(tmp_path / "run@last", recipe=tiny.LINEAR).epoch == 1


@pytest.mark.parametrize("step", [6, 8])
def test_resume_stays_exact(steered, tmp_path, monkeypatch, step):
    tiny.stop_at(step, signal.SIGINT, RECIPE, tmp_path, monkeypatch)
    run = tiny.train(RECIPE, tmp_path, resume=True)
    assert (tiny.outcome(run), run.losses) == (tiny.outcome(steered), steered.losses)


def test_own_numbers_are_the_whole_batchs_on_replicas(steered, tmp_path):
    run = tiny.train(RECIPE.replace(epochs=1), tmp_path, replicas=2)
    for key in ("train_middle", "head_norm"):
        assert run.history[0][key] == pytest.approx(steered.history[0][key], rel=1e-3)


@pytest.mark.parametrize(("select", "epoch"), [("last", 3), ("max:train_loss", 1), ("min:val_loss", 3)])
def test_select(tmp_path, select, epoch):
    recipe = tiny.LINEAR.replace(select=select, learning_rate=0.003)
    assert tiny.train(recipe, tmp_path, eager=True).epoch == epoch


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"select": "max:val_robust", "metrics": metrics}, "names val_robust.*val_slope"),
        ({"select": "min:val_loss", "val_fraction": 0}, "needs validation images"),
        ({"metrics": lambda model, x, targets: {"logits": targets}}, r"'logits' must be \[N\]"),
        ({"model": lambda k: nn.Sequential([nn.Flatten(), nn.Dense(k)])}, r"layer 1 .* is a list.*\*layers"),
        ({"model": lambda k: nn.Sequential(nn.Flatten, nn.Dense(k))}, r"Write Flatten\(\)"),
        (
            {"model": lambda k: nn.Sequential(nn.Conv2D(2), nn.Residual(nn.Conv2D(3)))},
            "layer 2 Residual, given 8x8x2",
        ),
        (
            {"model": lambda k: nn.Sequential(nn.Flatten(), nn.Sequential(nn.Conv2D(k)))},
            "layer 2.1 Conv2D, given 64",
        ),
        ({"model": lambda k: nn.Frozen(tiny.linear(k))}, "no weight to train"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_place(tmp_path, change, named):
    with pytest.raises(UserError, match=named) as error:
        tiny.train(tiny.LINEAR.replace(**change), tmp_path / "run", eager=True)
    assert "\n" not in str(error.value) and not (tmp_path / "run").exists()


MAKER = """
from cnn_raw import Recipe, nn

def make(gain=2.0, widths=(4,), bias=True):
    head = lambda classes: nn.Dense(classes, bias=bias)

    def net(classes):
        return nn.Sequential(nn.Flatten(), *map(nn.Dense, widths), nn.Scale(gain), head(classes))

    return Recipe(net, data="data.npz", epochs=1, learning_rate=0.01 / gain)
"""


def test_own_settings_are_flags_and_are_saved(tmp_path, monkeypatch, capsys):
    def train(flags):
        return main(["train", "--kernels", "plain", "--eager", *flags.split()])

    monkeypatch.chdir(tmp_path)
    tiny.write_npz("data.npz")
    Path("idea.py").write_text(MAKER)
    assert train("--recipe idea.py:make --out run --gain 0.5 --widths 6,5 --nobias --seed 3") == 0
    assert train("--recipe idea.py:make --gian 1") == train("--recipe idea.py:make --gain much") == 2
    assert "did you mean --gain" in capsys.readouterr().err
    recipe = resolve("idea.py:make").replace(seed=3).replace(gain=0.5)
    assert (recipe.seed, recipe.learning_rate) == (3, 0.02)
    assert train("--recipe idea.py:make --out run --resume --epochs 2") == 0
    Path("idea.py").unlink()
    assert train("--resume --out run --trust_code --gain 3") == 2
    assert "the run has gain 0.5, not 3" in capsys.readouterr().err
    assert train("--resume --out run --trust_code --epochs 3") == 0
    run = load_run("run", trust_code=True)
    assert run.recipe.settings == {"gain": 0.5, "widths": (6, 5), "bias": False}
    assert run.model.layers[3].factor == 0.5 and len(run.history) == 3


def test_few_calls_lead_from_fit_to_the_optimizers_formula(tmp_path):
    depths = []

    class Watching(optim.SGD):
        def direction(self, *arguments):
            package = str(Path(cnn_raw.__file__).parent)
            depths.append(sum(frame.filename.startswith(package) for frame in inspect.stack(0)))
            return super().direction(*arguments)

    tiny.train(tiny.LINEAR.replace(optimizer=Watching, epochs=1), tmp_path, kernels="auto")
    assert max(depths) <= 9


def test_a_field_that_was_set_survives_a_change_of_setting():
    def scaled(width=1):
        return tiny.RECIPE.replace(learning_rate=1e-3 / width)

    assert make(scaled).replace(width=4).learning_rate == 2.5e-4
    assert make(scaled).replace(learning_rate=1e-3).replace(width=2).replace(width=4).learning_rate == 1e-3
    with pytest.raises(UserError, match="pad is a field"):
        make(lambda pad=1: tiny.RECIPE)


def test_the_shuffler_may_drop_the_last_batch(tmp_path, monkeypatch):
    shuffle, sizes = Trainer.shuffle, []
    monkeypatch.setattr(Trainer, "shuffle", lambda *given: shuffle(*given)[:-1])
    tiny.watch_steps(monkeypatch, lambda _, batch: sizes.append(batch.shape[0]))
    assert len(tiny.train(tiny.LINEAR, tmp_path, eager=True).history) == 3 and sizes == [16] * 9
