import json

import numpy as np
import pytest
from data_samples import pictures

from cnn_raw.data import fit_normalizer, limits, restore_normalizer
from cnn_raw.data.normalizers import NORMALIZERS
from cnn_raw.errors import UserError

TRAIN, OTHER = pictures(200, 4, 5)[0] // 2 + 30, pictures(7, 4, 5, seed=1)[0]
ALL, EACH = (0, 1, 2), {"axis": (1, 2, 3), "keepdims": True}


def zca(x, train):
    flat = train.reshape(len(train), -1) / 255
    _, singular, v = np.linalg.svd((flat - flat.mean(0)) / np.sqrt(len(flat)), full_matrices=False)
    white = (x.reshape(len(x), -1) / 255 - flat.mean(0)) @ v.T / np.sqrt(singular**2 + 0.01) @ v
    return white.reshape(x.shape)


FORMULAS = {
    "minmax": lambda x, train: (x - train.min()) / np.ptp(train),
    "center": lambda x, train: (x - train.mean(ALL)) / 255,
    "standard": lambda x, train: (x - train.mean(ALL)) / train.std(ALL),
    "sample_center": lambda x, _: (x - x.mean(**EACH)) / 255,
    "sample_standard": lambda x, _: (x - x.mean(**EACH)) / x.std(**EACH),
    "zca": zca,
}


@pytest.mark.parametrize("name", NORMALIZERS)
def test_a_normalizer_follows_its_formula_and_survives_saving(name, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_VALUES", 1000)
    normalizer = fit_normalizer(name, TRAIN)
    np.testing.assert_allclose(normalizer(OTHER), FORMULAS[name](OTHER.astype(float), TRAIN), atol=2e-5)
    state = {
        k: v if isinstance(v, np.ndarray) else json.loads(json.dumps(v))
        for k, v in normalizer.state().items()
    }
    np.testing.assert_array_equal(restore_normalizer(state)(OTHER), normalizer(OTHER))


@pytest.mark.parametrize("name", NORMALIZERS)
def test_constant_images_give_zeros(name):
    constant = np.full((3, 4, 4, 3), 7, np.uint8)
    np.testing.assert_allclose(fit_normalizer(name, constant)(constant), 0, atol=1e-6)


def test_zca_refuses_images_whose_covariance_would_not_fit():
    with pytest.raises(UserError, match="--image_size"):
        fit_normalizer("zca", np.zeros((2, 224, 224, 3), np.uint8))
