import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from data_samples import pictures
from PIL import Image
from scipy import ndimage

from cnn_raw.data import Augmentation, resize, views
from cnn_raw.data.augment import enlarge, jitter, rotate

IMAGE = np.random.default_rng(0).integers(0, 256, (10, 20, 3), np.uint8)
BATCH = np.stack([IMAGE] * 300)
EVERYTHING = Augmentation(0.1, 2, "alternating", True, 15, 0.3, 0.2, 0.5)


def augmented(images=BATCH, epoch=0, seed=(1, 2), rows=None, **settings):
    rows = np.arange(len(images)) if rows is None else rows
    return Augmentation(**settings)(images, rows, epoch, seed).numpy()


def crops(down, across, mode):
    padded = np.pad(IMAGE, [(down, down), (across, across), (0, 0)], mode)
    return [padded[i : i + 10, j : j + 20] for i in range(2 * down + 1) for j in range(2 * across + 1)]


def blanked(top, left):
    image = IMAGE.astype("f4")
    image[top : top + 8, left : left + 16] = IMAGE.mean()
    return image


@pytest.mark.parametrize(
    ("settings", "outcomes"),
    [
        ({}, [IMAGE]),
        ({"flip": "random"}, [IMAGE, IMAGE[:, ::-1]]),
        ({"flip": "alternating"}, [IMAGE, IMAGE[:, ::-1]]),
        ({"vertical_flip": True}, [IMAGE, IMAGE[::-1]]),
        ({"flip": "random", "vertical_flip": True}, [IMAGE, IMAGE[::-1], IMAGE[:, ::-1], IMAGE[::-1, ::-1]]),
        ({"shift": 0.1}, crops(1, 2, "edge")),
        ({"pad": 2}, crops(2, 2, "reflect")),
        ({"pad": 1, "flip": "random"}, [c[:, ::step] for c in crops(1, 1, "reflect") for step in (1, -1)]),
        ({"cutout": 0.8}, [blanked(*corner) for corner in itertools.product(range(3), range(5))]),
    ],
)
def test_each_image_is_one_of_the_outcomes_and_every_outcome_occurs(settings, outcomes):
    distances = np.abs(augmented(**settings)[:, None] - np.stack(outcomes)).max((2, 3, 4))
    assert distances.min(1).max() < 1e-3
    counts = np.bincount(distances.argmin(1), minlength=len(outcomes))
    assert counts.min() > 0 and counts.max() < min(len(BATCH) + 1, 1.2 * len(BATCH) / len(outcomes) + 25)


def test_alternating_flip_shows_each_example_both_ways_in_any_two_epochs():
    rows = np.random.default_rng(0).permutation(len(BATCH))
    first = augmented(flip="alternating", epoch=3)
    second = augmented(flip="alternating", epoch=4, seed=(5, 6), rows=rows)
    np.testing.assert_array_equal(second, first[rows, :, ::-1])


def test_rotation_is_scipys():
    images, degrees = pictures(4, 9, 14)[0].astype("f4"), [0, 20, -45, 180]
    expected = [
        ndimage.rotate(x, d, reshape=False, order=1, mode="nearest")
        for x, d in zip(images, degrees, strict=True)
    ]
    np.testing.assert_allclose(
        rotate(tf.constant(images), np.radians(degrees, dtype="f4")), expected, atol=1e-2
    )


def test_rotation_spans_the_angles_asked_for():
    ramp = np.broadcast_to(np.arange(9, dtype="u1")[:, None], (300, 9, 9, 1))
    turned = augmented(ramp, rotation=30)[..., 0]
    degrees = np.degrees(np.arcsin(turned[:, 5, 4] - turned[:, 4, 4]))
    assert -30.01 < degrees.min() < -28 and 28 < degrees.max() < 30.01


def test_enlarging_a_part_is_pillows():
    image = np.random.default_rng(0).uniform(0, 255, (10, 20)).astype("f4")
    high, wide, top, left = parts = np.float32([[1, 0.5, 0.33], [1, 0.25, 0.9], [0.4, 0, 0.7], [0.2, 1, 0.1]])
    boxes = np.c_[left * (1 - wide) * 20, top * (1 - high) * 10]
    boxes = np.c_[boxes, boxes + np.c_[wide * 20, high * 10]].tolist()
    expected = [Image.fromarray(image).resize((20, 10), Image.Resampling.BILINEAR, box) for box in boxes]
    np.testing.assert_allclose(enlarge(np.stack([image[..., None]] * 3), *parts)[..., 0], expected, atol=1e-2)


def test_resized_crops_span_the_areas_shapes_and_places_and_stay_inside():
    ramps = np.stack(np.meshgrid(np.arange(20), np.arange(30), indexing="ij"), -1).astype("u1")
    crops = augmented(np.stack([ramps] * 1000), crop=0.3)
    shares = crops[:, 10, 15] - crops[:, 9, 14]  # an output pixel's height and width, in input pixels
    areas, stretches = shares.prod(1), shares[:, 1] / shares[:, 0]
    np.testing.assert_allclose(np.quantile(areas, [0, 0.5, 1]), [0.3, 0.65, 1], atol=0.02)
    np.testing.assert_allclose(np.quantile(stretches, [0, 0.5, 1]), [3 / 4, 1, 4 / 3], atol=0.02)
    before = (crops[:, 10, 15] + 0.5 - shares * [10.5, 15.5]) / [20, 30]
    places = (before / (1 - shares))[shares.max(1) < 0.95]
    np.testing.assert_allclose(np.quantile(places, [0, 0.5, 1], 0).T, [[0, 0.5, 1]] * 2, atol=0.05)


def test_augmentation_uses_no_operation_that_a_gpu_leaves_to_the_host():
    trace = tf.function(Augmentation(0.1, 2, "random", True).__call__).get_concrete_function
    operations = trace(BATCH, np.arange(len(BATCH)), 0, (1, 2)).graph.get_operations()
    results = [(op.type, y) for op in operations for y in op.outputs]
    assert {y.dtype for kind, y in results if kind == "GatherV2"} == {tf.float32}
    assert max(y.shape.num_elements() for _, y in results if y.dtype == tf.int32) <= len(BATCH) * 20


def test_jitter_scales_brightness_and_contrast():
    x, brightness, contrast = pictures(2)[0].astype("f4"), np.float32([0.8, 1.3]), np.float32([1.2, 0.9])
    expected = [
        np.clip(b * (i.mean() + c * (i - i.mean())), 0, 255)
        for i, b, c in zip(x, brightness, contrast, strict=True)
    ]
    np.testing.assert_allclose(jitter(x, brightness, contrast), expected, atol=1e-3)
    gains = augmented(np.full((300, 2, 2, 3), 100, "u1"), jitter=0.2)
    assert 80 <= gains.min() < 82 and 118 < gains.max() <= 120


@pytest.mark.parametrize("shape", [(5, 9, 14, 3), (1, 8, 8, 1), (3, 1, 2, 4)])
def test_all_together_depend_on_the_seed_alone_eager_or_compiled(shape):
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    rows, epoch, compiled = (
        tf.range(shape[0], dtype="int64"),
        tf.constant(1, "int64"),
        tf.function(EVERYTHING.__call__),
    )
    first, other = (compiled(images, rows, epoch, tf.constant([7, k], "int64")) for k in (0, 1))
    assert first.shape == shape and np.abs(first - other).max() > 1
    np.testing.assert_allclose(
        first, EVERYTHING(images, rows, epoch, tf.constant([7, 0], "int64")), atol=1e-2
    )


@pytest.mark.parametrize("size", [(24, 24), (32, 32), (20, 40)])
def test_resizing_is_keras(size):
    images, _ = pictures(3)
    np.testing.assert_allclose(
        resize(tf.constant(images), size), keras.layers.Resizing(*size)(images.astype("f4")), atol=1e-3
    )


def test_test_views_start_with_the_image_and_mirror_only_on_request():
    plain = [IMAGE, crops(1, 1, "reflect")[0], crops(1, 1, "reflect")[-1]]
    np.testing.assert_array_equal(np.concatenate(views(IMAGE[None], False)), plain)
    np.testing.assert_array_equal(
        np.concatenate(views(IMAGE[None], True)), plain + [x[:, ::-1] for x in plain]
    )
