"""`check` passes sound math, and names each planted fault."""

import numpy as np
import pytest
import tensorflow as tf

from cnn_raw import Recipe, check, nn, optim, preset
from cnn_raw.analysis.checks import agreement, check_recipe, prepare
from cnn_raw.analysis.checks.agreement import check_compiled, check_kernels
from cnn_raw.analysis.checks.gradients import check_gradients
from cnn_raw.analysis.checks.inference import check_inference
from cnn_raw.analysis.checks.overfitting import check_overfitting
from cnn_raw.analysis.checks.specimen import Subject
from cnn_raw.analysis.checks.variables import check_variables
from cnn_raw.engine.step import train_step
from cnn_raw.recipes import PRESETS


def around(make=nn.ReLU, **fields):
    """A tiny network whose second layer is `make()`, on images with many ties and zeros."""
    recipe = Recipe(lambda n: nn.Sequential(nn.Conv2D(4), make(), nn.Flatten(), nn.Dense(n)), **fields)
    x = np.random.default_rng(0).integers(0, 2, (8, 6, 6, 2))
    return Subject(recipe, tf.constant(x, tf.float32), tf.one_hot(np.arange(8) % 3, 3))


def formula(function):
    return type("Mine", (nn.Layer,), {"__call__": lambda self, x, *, training, seed=None: function(x)})


def slope_times(factor, x):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: factor * g))(tf.convert_to_tensor(x))


class Gain(nn.Layer):
    def __init__(self, use=lambda x, gain: x * gain):
        self.use = use

    def build(self, x, rng):
        self.gain = tf.Variable(tf.ones(x.shape[-1], x.dtype), name="gain")

    def __call__(self, x, *, training, seed=None):
        return self.use(x, self.gain)


class Hidden(nn.Layer):
    def build(self, x, rng):
        gain = tf.Variable(tf.ones([], x.dtype), name="gain")
        self.scale = lambda x: gain * x

    def __call__(self, x, *, training, seed=None):
        return self.scale(x)


class Counting(nn.Layer):
    """Its output depends on state that each call changes."""

    def __init__(self, always=False):
        self.always = always

    def build(self, x, rng):
        self.calls = tf.Variable(tf.ones([], x.dtype), trainable=False, name="calls")

    def __call__(self, x, *, training, seed=None):
        if training or self.always:
            self.calls.assign_add(1)
        return x / self.calls


class AlwaysTraining(nn.BatchNorm):
    def __call__(self, x, *, training, seed=None):
        return super().__call__(x, training=True)


class Uphill(optim.Optimizer):
    def direction(self, g, t):
        return -g, ()


class PythonCounter(optim.Optimizer):
    count = 0

    def direction(self, g, t):
        self.count += 1
        return g / self.count, ()


def detached(logits, targets):
    return nn.cross_entropy(tf.stop_gradient(logits), targets)


def step_with_python_state(learner, x, targets, rate, seed):
    learner.calls = getattr(learner, "calls", 0) + 1
    return train_step(learner, x, targets, rate * learner.calls, seed)


def steeper(factor):
    return formula(lambda x: slope_times(factor, x))


FAULTS = {  # for each check: what it must say, and the arguments of `around` that plant the fault
    check_gradients: {
        "2 Mine: the gradient in its input is 10.0% off": {"make": steeper(1.1)},
        "2 Mine: the gradient in its input is 1.0% off": {"make": steeper(0.99)},
        "2 Gain: the gradient in gain is 100.0% off": {
            "make": lambda: Gain(lambda x, w: x * slope_times(2, w))
        },
        "2.2 Mine": {"make": lambda: nn.Residual(nn.ReLU(), steeper(2)())},
        "2 Mine: the gradient in its input": {"make": formula(lambda x: x * tf.stop_gradient(tf.sigmoid(x)))},
        "is not finite": {"make": formula(lambda x: tf.where(x > 0, x**0.5, 0))},
        "the loss: the gradient in the logits is cut off": {"loss": detached},
    },
    check_variables: {
        "no gradient reaches 1 Conv2D/b, 1 Conv2D/w, 4 Dense/b": {"loss": detached},
        "no gradient reaches 2 Gain/gain": {"make": lambda: Gain(lambda x, gain: x)},
        "2 Hidden: the variable gain is neither trained nor saved": {"make": Hidden},
    },
    check_inference: {
        "2 Mine: an image gives another output alone": {"make": formula(lambda x: x - tf.reduce_mean(x, 0))},
        "2 Mine: the same batch": {"make": formula(lambda x: tf.nn.dropout(x, 0.5))},
        "2 Counting: inference changes its variable calls": {"make": lambda: Counting(always=True)},
        "2 AlwaysTraining": {"make": AlwaysTraining},
        "Does a sum lack its axis?": {"loss": lambda y, t: nn.cross_entropy(y, t) + tf.reduce_sum(t * y)},
    },
    check_compiled: {
        "2 Mine: its output changes": {"make": formula(lambda x: x * np.random.uniform(1, 2, x.shape[1:]))},
        "the augmentation changes": {"augment": lambda x, targets, seed: (tf.nn.dropout(x, 0.5), targets)},
        "the optimizer's update changes": {"optimizer": PythonCounter},
        "the step's update changes": {"step": step_with_python_state},
    },
    check_overfitting: {
        "the optimizer's sign": {"optimizer": Uphill},
        "the loss is nan at step": {"optimizer": "sgd", "learning_rate": 1e30},
    },
}
SOUND = {
    "kinks": lambda: nn.Residual(nn.ReLU(), nn.MaxPool(3, stride=1, padding="SAME"), nn.LeakyReLU()),
    "state": Counting,
    "float32 inside": formula(lambda x: tf.cast(tf.tanh(tf.cast(x, tf.float32)), x.dtype)),
    "a bias that cancels": lambda: nn.Residual(nn.Conv2D(4), nn.BatchNorm(), nn.Dropout(0.2)),
    "a branch that starts at zero": lambda: nn.Residual(
        nn.Conv2D(4), nn.Conv2D(4, init=lambda s, _: np.zeros(s))
    ),
}


@pytest.mark.parametrize(("find", "words"), [(find, words) for find in FAULTS for words in FAULTS[find]])
def test_a_planted_fault_is_named_and_nothing_else_is(find, words):
    (fault,) = find(around(**FAULTS[find][words]))
    assert words in fault


@pytest.mark.parametrize("row", SOUND)
def test_sound_math_raises_no_alarm(row):
    for find in (check_gradients, check_variables, check_inference, check_compiled):
        assert find(around(SOUND[row])) == []


def test_a_fast_kernel_that_is_off_is_named(monkeypatch):
    assert check_kernels(around(step=train_step)) == []

    def spoil(function):
        def spoiled(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(tf.nn, "relu", lambda x, relu=tf.nn.relu: 1.001 * relu(x))
                return function(*arguments)

        return spoiled

    monkeypatch.setattr(agreement.kernels, "accelerate", spoil)
    (fault,) = check_kernels(around())
    assert fault.startswith("2 ReLU: its output changes by 1.0e-03") and "--kernels plain" in fault


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_passes(name):
    """Leaves out the slow comparison with the fast kernels, which have tests of their own."""
    outcomes = check_recipe(preset(name).replace(data="digits"), kernels="plain")
    assert [faults for _, faults in outcomes] == [[], [], [], [], None, []]


def test_the_sample_has_every_class():
    assert np.sum(prepare(preset("raw").replace(data="digits")).targets, 0).min() >= 1


IDEA = """
import tensorflow as tf
from cnn_raw import Recipe, nn

class Mine(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return {}

RECIPE = Recipe(lambda n: nn.Sequential(nn.Flatten(), Mine(), nn.Dense(n)), data="digits")
"""


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("x * x", 0, "passes."),
        ("x * tf.stop_gradient(x)", 1, "2 Mine: the gradient in its input is 50.0% off"),
        ("x * tf.constant(2.0)", 1, "return x * tf.constant(2.0)"),
        ("x if tf.reduce_max(x) > 0 else -x", 1, "FAIL  compiled code matches eager"),
        ("x * missing", 2, "line 7"),
    ],
)
def test_the_command_reports_on_a_users_file(body, status, words, tmp_path, capsys):
    (tmp_path / "idea.py").write_text(IDEA.format(body))
    assert check.main(["--recipe", f"{tmp_path}/idea.py:RECIPE", "--kernels", "plain"]) == status
    output = "".join(capsys.readouterr())
    assert words in output and "Traceback" not in output
