"""The benchmark's bookkeeping, and that its three frameworks build the same networks. Nothing is timed."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tensorflow as tf

from cnn_raw import preset
from cnn_raw.engine.build import build_model


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "benchmark")
    return importlib.import_module


@pytest.mark.parametrize("peer", ["keras", "torch"])
def test_a_peer_trains_as_many_weights_as_we_do(script, peer):
    pytest.importorskip(peer)
    for name, network in script("networks").NETWORKS.items():
        recipe = getattr(script("our_twins"), name, None) or preset(name)
        ours = build_model(recipe, tf.zeros((2, *network.shape)), 10).trainable_variables
        twin = script(f"{peer}_peer").twin(network)
        theirs = twin.trainable_weights if peer == "keras" else twin.parameters()
        assert sorted(sorted(w.shape) for w in ours) == sorted(
            sorted(w.squeeze().shape if w.ndim == 3 else w.shape) for w in theirs
        )


def test_rounds_alternate_and_only_a_hopeless_keras_setting_drops_out(script, tmp_path):
    speeds = {"Keras as installed": 5, "Keras, oneDNN on": 10, "Keras, oneDNN off": 9, "PyTorch": 1, "us": 30}
    order = []
    contestants = {name: lambda name=name: order.append(name) or speeds[name] for name in speeds}
    samples = script("bench").Bench(SimpleNamespace(rounds=3), tmp_path).alternate(contestants)
    kept = list(speeds)[1:]
    assert order == [*speeds, *kept[::-1], *kept]
    row = script("bench").speed_row("x", samples, "us", script("processes").PEERS, 2)
    assert (row.figure, row.met, row.other) == (3, True, "10 (Keras, oneDNN on)")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_the_first_epoch_is_left_out_and_a_failure_shows_its_output(script, tmp_path):
    rows = "".join(f'{{"images_per_second": {n}}}\n' for n in (1, 2))
    training = f"open({str(tmp_path / 'metrics.jsonl')!r}, 'w').write({rows!r}); raise SystemExit('spent')"
    speeds = script("processes").epoch_speeds(["-c", training], tmp_path)
    assert next(speeds) == 2
    with pytest.raises(RuntimeError, match="failed:\nspent"):
        next(speeds)
