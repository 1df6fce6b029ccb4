import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

from cnn_raw import load_run
from cnn_raw.errors import UserError
from cnn_raw.records.folder import RunFolder

RECIPE = tiny.LINEAR.replace(epochs=2, batch_size=27, normalize="zca", layer_stats=True)
PIXELS = tiny.images(9, seed=5).images


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tiny.train(RECIPE, tmp_path_factory.mktemp("whole"), eager=True)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def garble(path):
    """Changes one digit where there is one, so that JSON stays valid."""
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[next((k for k in range(middle, len(content)) if content[k] in b"2345"), middle)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [truncate, garble, Path.unlink])
def test_damage_to_any_file_is_repaired_or_refused(whole, tmp_path, capsys, damage):
    for number, file in enumerate(tiny.contents(whole.path)):
        name = file.relative_to(whole.path).as_posix()
        if "step-000000002" in name:  # the one before is read only when the latest is damaged
            continue
        copy = shutil.copytree(whole.path, tmp_path / str(number))
        damage(copy / name)
        if name in ("run.json", "normalizer.npz") or name.startswith("code/"):
            for reopen in (load_run, lambda path, **trust: tiny.train(None, path, resume=True, **trust)):
                with pytest.raises(UserError, match=f"{name} is (damaged|missing)"):
                    reopen(copy, trust_code=True)
            continue
        if name == "trained_on.npy":
            with pytest.raises(UserError, match=f"{name} is (damaged|missing)"):
                tiny.train(RECIPE, copy, resume=True)
            continue
        try:
            logits = load_run(copy, trust_code=True, kernels="plain").logits(PIXELS)
            np.testing.assert_allclose(logits, whole.logits(PIXELS), atol=1e-5)
        except UserError as error:
            assert name in str(error) and "--resume" in str(error)
        capsys.readouterr()
        assert tiny.outcome(tiny.train(RECIPE, copy, resume=True)) == tiny.outcome(whole)
        assert ("falling back" in capsys.readouterr().err) == name.startswith("checkpoints")
        assert all((copy / path.relative_to(whole.path)).is_file() for path in tiny.contents(whole.path))


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda path: [truncate(f) for f in path.rglob("*.index")]])
def test_a_run_with_no_good_checkpoint_never_starts_over(whole, tmp_path, damage):
    copy = shutil.copytree(whole.path, tmp_path / "run")
    damage(copy / "checkpoints")
    before = tiny.contents(copy)
    with pytest.raises(UserError, match="cannot resume"):
        tiny.train(RECIPE, copy, resume=True)
    assert tiny.contents(copy) == before


def test_nothing_is_overwritten(whole, tmp_path):
    before = tiny.contents(whole.path)
    with pytest.raises(UserError, match="already holds a run"):
        tiny.train(RECIPE, whole.path)
    assert tiny.contents(whole.path) == before
    for name in ("result.json", "curves.png", "normalizer.npz"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(UserError, match=f"overwrite.*{name}"):
            tiny.train(RECIPE, tmp_path)
        assert tiny.contents(tmp_path) == {tmp_path / name: b"mine"}
        (tmp_path / name).unlink()


def test_a_second_training_is_kept_out(tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(UserError, match="another training"):
        tiny.train(RECIPE, tmp_path)


def test_a_path_is_not_a_glob(whole, tmp_path):
    sibling = shutil.copytree(whole.path, tmp_path / "runX1Y é")
    before = tiny.contents(sibling)
    tiny.train(RECIPE.replace(epochs=1, tensorboard=True), tmp_path / "run*[1]? é", eager=True)
    assert tiny.outcome(tiny.train(RECIPE, tmp_path / "run*[1]? é", resume=True)) == tiny.outcome(whole)
    assert tiny.contents(sibling) == before


def test_a_full_disk_keeps_the_last_checkpoint(whole, tmp_path, monkeypatch):
    def fsync(descriptor):
        if (tmp_path / "checkpoints/step-000000004/latest.index").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        tiny.train(RECIPE, tmp_path, eager=True)
    assert tiny.saved_steps(tmp_path) == [0, 2]
    assert tiny.outcome(tiny.train(RECIPE, tmp_path, resume=True)) == tiny.outcome(whole)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(UserError, match="format 3.*Upgrade"):
        load_run(tmp_path)


def test_a_run_of_format_1_opens():
    run = load_run(Path(__file__).parent / "format_1", trust_code=True, kernels="plain")
    accuracy = run.classifier.score(tiny.dataset().test).accuracy
    assert accuracy == run.result["test_accuracy"] > 0.9
    assert run.class_names == ("a", "b", "c") and run.history and run.layer_history and run.info["framing"]
