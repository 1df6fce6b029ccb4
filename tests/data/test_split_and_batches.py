import tracemalloc

import numpy as np
import pytest

from cnn_raw.data import Dataset, Split, minibatches, one_hot, split_dataset
from cnn_raw.errors import UserError


def sorted_by_class(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    split = Split(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)
    return Dataset("sorted", split, None, split, tuple(map(str, range(len(counts)))))


@pytest.mark.parametrize("seed", range(20))
def test_the_split_is_a_stratified_partition(seed):
    rng = np.random.default_rng(seed)
    counts, share = rng.integers(1, 200, rng.integers(2, 12)), rng.uniform(0.05, 0.5)
    parts = split_dataset(sorted_by_class(counts), val_fraction=share, seed=seed)
    assert sorted([*parts.train.rows, *parts.val.rows]) == list(range(counts.sum()))
    assert abs(len(parts.val) - share * counts.sum()) <= 0.5
    assert np.abs(np.bincount(parts.val.labels, minlength=len(counts)) - share * counts).max() < 1.5


def test_the_split_is_shuffled_and_depends_on_the_seed_alone():
    first, again, other = (
        split_dataset(sorted_by_class([500, 500]), val_fraction=0.2, seed=seed).val.rows for seed in (1, 1, 2)
    )
    assert first.tolist() == again.tolist()
    assert 20 < len(set(first) & set(other)) < 60  # 40 by chance


def test_a_rare_class_is_trained_on_even_under_a_limit():
    parts = split_dataset(sorted_by_class([1000, 10, 1]), val_fraction=0.2, seed=0)
    assert np.bincount(parts.val.labels).tolist() == [200, 2]
    parts = split_dataset(sorted_by_class([1000, 10, 1]), val_fraction=0.2, seed=0, limit=20)
    assert [len(split) for split in (parts.train, parts.val, parts.test)] == [20, 20, 20]
    assert set(parts.train.labels) == {0, 1, 2}


def test_a_validation_split_that_came_with_the_data_is_kept():
    given = split_dataset(sorted_by_class([9, 9]), val_fraction=0.5, seed=0)
    assert split_dataset(given, val_fraction=0.1, seed=1) == given


def test_one_image_a_class_leaves_nothing_to_hold_out():
    assert split_dataset(sorted_by_class([1, 1]), val_fraction=0, seed=0).val is None
    with pytest.raises(UserError, match="--val_fraction 0"):
        split_dataset(sorted_by_class([1, 1]), val_fraction=0.1, seed=0)


@pytest.mark.parametrize(("count", "sizes"), [(33, [32, 1]), (5, [5]), (64, [32, 32])])
def test_an_epoch_shows_every_example_once(count, sizes):
    batches = list(minibatches(count, 32, seed=0, epoch=0))
    assert [len(batch) for batch in batches] == sizes
    assert sorted(np.concatenate(batches)) == list(range(count))


def test_the_order_depends_on_seed_and_epoch():
    orders = [tuple(next(minibatches(50, 50, *key))) for key in [(0, 1), (1, 0), (0, 0), (0, 0)]]
    assert len(set(orders)) == 3 and orders[2] == orders[3]


def test_one_hot():
    np.testing.assert_array_equal(one_hot(np.array([2, 0, 2]), 4), np.eye(4)[[2, 0, 2]])


@pytest.mark.parametrize("arrange", [np.asfortranarray, lambda x: x[::-1], lambda x: x.transpose(0, 2, 1, 3)])
def test_a_batch_costs_its_own_size_whatever_the_order_of_the_array(arrange):
    pixels = arrange(np.random.default_rng(0).integers(256, size=(2000, 16, 16, 3), dtype=np.uint8))
    split = Split(pixels, np.zeros(len(pixels)))
    tracemalloc.start()
    batch, (_, peak) = split.take([5, 3]), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(batch, pixels[[5, 3]]) and peak < pixels.nbytes / 20
