"""Every preset through `fit`, under the default kernels and under the plain ones."""

import numpy as np
import pytest

from cnn_raw import fit, optim, preset
from cnn_raw.data import Dataset, Split
from cnn_raw.recipes import PRESETS

FROM_SCRATCH = [name for name in PRESETS if name != "finetune"]  # which needs published weights
ONE_SMALL_STEP = {
    "epochs": 1, "min_steps": 0, "batch_size": 8, "learning_rate": 1e-6, "resize": (1,), "tta": False,
    "val_fraction": 0, "patience": 0, "refresh_batches": 0, "layer_stats": False,
}  # fmt: skip


def split(count, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, 32, 32, 3), np.uint8)
    return Split(pixels, np.arange(count) % 3)


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_a_preset_takes_the_same_step_under_both(name, tmp_path, capsys, monkeypatch):
    """SGD stands in for the optimizer. With no momentum, its state is the gradient."""

    def train(kernels):
        run = fit(recipe, tmp_path / kernels, dataset=dataset, device="cpu", kernels=kernels, quiet=True)
        taken = next(sgd for sgd in reversed(made) if sgd.steps == 1)
        return run, np.concatenate([np.ravel(g) for (g,) in taken.state]), run.logits(dataset.test.images)

    made, dataset = [], Dataset("noise", split(8, 0), None, split(8, 1), ("a", "b", "c"))
    build = optim.SGD.build
    monkeypatch.setattr(optim.SGD, "build", lambda sgd, weights: made.append(sgd) or build(sgd, weights))
    recipe = preset(name).replace(optimizer=optim.SGD, **ONE_SMALL_STEP)
    (fast, gradient, logits), (plain, expected_gradient, expected_logits) = train("auto"), train("plain")
    assert (fast.info["kernels"], plain.info["kernels"]) == ("fast", "plain")
    assert "plain" not in capsys.readouterr().err
    assert fast.history[0]["train_loss"] == pytest.approx(plain.history[0]["train_loss"], rel=3e-4)
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3 * np.abs(expected_logits).max())
    # Rounding tips a few ReLUs and pools the other way, which sends their gradients elsewhere.
    assert np.linalg.norm(gradient - expected_gradient) < 0.05 * np.linalg.norm(expected_gradient)
