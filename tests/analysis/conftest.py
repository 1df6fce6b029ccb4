"""A small run on classes with odd names."""

import numpy as np
import pytest
from PIL import Image

from cnn_raw import fit, nn, preset

ODD_NAMES = ("$x$", "<script>alert(1)<", "=1+1", "a&b'\"", "日本語")  # in sorted order


def small_net(classes):
    return nn.Sequential(nn.Conv2D(8, 5, stride=2), nn.ReLU(), nn.MaxPool(), nn.Flatten(), nn.Dense(classes))


@pytest.fixture(scope="session")
def odd_run(tmp_path_factory):
    """Trained on noise, so that it makes mistakes, in class folders with odd names and no test set."""
    root, rng = tmp_path_factory.mktemp("odd"), np.random.default_rng(0)
    for name in ODD_NAMES:
        (folder := root / "photos" / name).mkdir(parents=True)
        for k in range(10):
            Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                folder / f"{name}{k}.png"
            )
    recipe = preset("raw").replace(model=small_net, data=root / "photos", epochs=2)
    return fit(recipe, root / "<b>run", kernels="plain", quiet=True)
