"""The recipe `finetune`, on tiny backbones of our own."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from test_loading import IMAGES, answers, assert_close, publish

from cnn_raw import data, fit, load_run, nn, preset, pretrained, train
from cnn_raw.pretrained import files
from cnn_raw.recipes import finetune


def stripes(counts, shape, seed):
    """Images and labels. Class k has noisy stripes of its own direction and width."""
    rng, labels = np.random.default_rng(seed), np.repeat(range(len(counts)), counts)
    waves = np.indices(shape[:2])[labels % 2] * (8 + 16 * (labels // 2))[:, None, None] / shape[0]
    images = 128 + 70 * np.sin(waves)[..., None] + rng.normal(0, 10, (len(labels), *shape))
    return images.clip(0, 255).astype(np.uint8), labels


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr(files, "fetch", lambda model, file: pytest.fail(f"{model} was asked of the hub"))


def recipe_on(folder, kind, counts=(12, 12, 12), **settings):
    publish(folder / "net", kind)
    (x, y), (x_test, y_test) = stripes(counts, (40, 36, 3), 0), stripes([8] * len(counts), (40, 36, 3), 1)
    np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    return preset("finetune", backbone=str(folder / "net"), **settings).replace(data=folder / "data.npz")


def backbone_has_moved(run, folder):
    net = nn.Sequential(*pretrained.load(folder / "net").layers[:-1])
    answers(net)
    pairs = zip(net.variables, run.model.layers[0].variables, strict=True)
    return [not np.array_equal(a, b) for a, b in pairs]


@pytest.mark.parametrize("kind", ["resnet18", "convnext_atto"])
def test_the_features_are_the_backbones_own_and_those_of_its_last_two_stages(tmp_path, kind):
    publish(tmp_path, kind)
    layers = pretrained.load(tmp_path).layers
    third, fourth, own = (answers(nn.Sequential(*layers[:depth])) for depth in (4, 5, 6))
    expected = [own, third.mean((1, 2)), third.max((1, 2)), fourth.mean((1, 2)), fourth.max((1, 2))]
    assert_close(answers(finetune.Features(*layers[:6]), IMAGES), np.hstack(expected))


def test_tiny_grey_photos_need_no_other_flag_and_the_run_needs_no_backbone_again(tmp_path, capsys):
    publish(tmp_path / "net", "convnext_atto")
    for k, (image, label) in enumerate(zip(*stripes((15, 15), (14, 20, 1), 0), strict=True)):
        (folder := tmp_path / "photos" / "ab"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(folder / f"{k}.png")
    flags = {"recipe": "finetune", "backbone": tmp_path / "net", "data": tmp_path / "photos"}
    assert (
        train.main([f"--{name}={value}" for name, value in (flags | {"out": tmp_path / "run"}).items()]) == 0
    )
    assert not capsys.readouterr().err

    run = load_run(tmp_path / "run")
    assert not any(backbone_has_moved(run, tmp_path))
    info = json.loads((tmp_path / "run" / "run.json").read_text())
    assert info["input_shape"] == [40, 36, 1] and run.recipe.keep_proportions
    assert info["normalizer"] == pretrained.load(tmp_path / "net").normalizer.state()
    assert run.result["val_accuracy"] == 1

    shutil.rmtree(tmp_path / "net")
    images = run.dataset().val.images
    assert np.array_equal(load_run(tmp_path / "run").predict(images), run.predict(images))
    longer = fit(
        out=tmp_path / "run", recipe=load_run(tmp_path / "run").recipe.replace(epochs=42), resume=True
    )
    assert len(longer.history) == 42 and longer.result["val_accuracy"] == 1


def test_a_rare_class_is_learned_beside_a_common_one(tmp_path):
    run = fit(recipe_on(tmp_path, "resnet18", counts=(200, 12, 12)), tmp_path / "run", quiet=True)
    assert run.result["test_accuracy"] == 1


def test_unfreezing_moves_every_weight_and_the_head_far_more(tmp_path):
    recipe = recipe_on(tmp_path, "convnext_atto", unfreeze=True).replace(layer_stats=False)
    run = fit(recipe, tmp_path / "run", kernels="plain", quiet=True)
    assert all(backbone_has_moved(run, tmp_path)) and run.result["test_accuracy"] == 1
    published = pretrained.load(tmp_path / "net")
    answers(published)
    drift = np.abs(run.model.layers[0].variables[1] - published.variables[1]).max()
    assert 100 * drift < np.abs(run.model.layers[-1].w).max()


def test_the_default_is_made_without_its_files_and_agrees_with_them():
    recipe = preset("finetune")
    if not isinstance(config := try_to_load_from_cache(finetune.BACKBONE, files.CONFIG), str):
        pytest.skip("the default backbone has not been downloaded")
    net = pretrained.load(config.removesuffix(files.CONFIG))
    assert recipe.image_size == net.image_size and isinstance(recipe.normalize, data.Standard)
    np.testing.assert_allclose([recipe.normalize.mean, recipe.normalize.deviation], [net.mean, net.deviation])
