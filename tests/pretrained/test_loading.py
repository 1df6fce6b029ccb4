"""Tiny networks of our own in timm's format, against NumPy statements of what timm computes."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tensorflow as tf
from huggingface_hub import constants
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file
from scipy.special import ndtr

from cnn_raw import nn, pretrained
from cnn_raw.errors import UserError

KINDS = ["resnet18", "resnext50_32x4d", "convnext_atto"]
INPUTS = {"input_size": [3, 40, 36], "crop_pct": 0.9, "mean": [0.2, 0.4, 0.6], "std": [0.1, 0.2, 0.4]}
IMAGES = np.random.default_rng(0).normal(size=(2, 38, 65, 3)).astype(np.float32)


class Reference:
    """Runs a network in NumPy, and draws each tensor the first time that it is needed."""

    def __init__(self, kind):
        self.kind, self.tensors, self.rng = kind, {}, np.random.default_rng(1)

    def tensor(self, key, *shape, low=-1.0, scale=1.0):
        return self.tensors.setdefault(key, (scale * self.rng.uniform(low, 1, shape)).astype(np.float32))

    def windows(self, x, size, stride, pad, fill=0):
        x = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], constant_values=fill)
        return sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]

    def conv(self, x, name, filters, size, stride=1, pad=0, groups=1):
        shape = filters, x.shape[-1] // groups, size, size
        w = self.tensor(f"{name}.weight", *shape, scale=np.prod(shape[1:]) ** -0.5)
        parts = zip(np.split(self.windows(x, size, stride, pad), groups, 3), np.split(w, groups), strict=True)
        y = np.concatenate([np.einsum("nijcuv,ocuv->nijo", *part) for part in parts], -1)
        return y + self.tensor(f"{name}.bias", filters) if "convnext" in self.kind else y

    def dense(self, x, name, units):
        return x @ self.tensor(f"{name}.weight", units, x.shape[-1]).T + self.tensor(f"{name}.bias", units)

    def norm(self, x, name):
        channels = x.shape[-1]
        if "convnext" in self.kind:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        else:
            self.tensors[f"{name}.num_batches_tracked"] = np.array(7)
            variance = self.tensor(f"{name}.running_var", channels, low=0.01, scale=0.1)
            x = (x - self.tensor(f"{name}.running_mean", channels, scale=0.1)) / np.sqrt(variance + 1e-5)
        return x * self.tensor(f"{name}.weight", channels) + self.tensor(f"{name}.bias", channels, scale=0.1)

    def resnet(self, x):
        x = self.norm(self.conv(x, "conv1", 8, 7, 2, 3), "bn1").clip(0)
        x = self.windows(x, 3, 2, 1, -np.inf).max((-2, -1))
        for at, width, stride in (("1.0", 8, 1), ("2.0", 6, 2), ("2.1", 6, 1), ("3.0", 8, 2), ("4.0", 10, 2)):
            at, y = f"layer{at}", x
            basic = [(width, 3, stride, 1), (width, 3, 1, 1)]
            bottleneck = [(4, 1), (4, 3, stride, 1, 2), (width, 1)]
            for k, window in enumerate(basic if self.kind == "resnet18" else bottleneck, 1):
                y = self.norm(self.conv(y.clip(0), f"{at}.conv{k}", *window), f"{at}.bn{k}")
            if stride > 1:
                x = self.norm(self.conv(x, f"{at}.downsample.0", width, 1, stride), f"{at}.downsample.1")
            x = (x + y).clip(0)
        return self.dense(x.mean((1, 2)), "fc", 5)

    def convnext(self, x):
        x = self.norm(self.conv(x, "stem.0", 4, 4, 4), "stem.1")
        for stage, (width, depth) in enumerate([(4, 1), (6, 2), (8, 1), (10, 1)]):
            if stage:
                at = f"stages.{stage}.downsample"
                x = self.conv(self.norm(x, f"{at}.0"), f"{at}.1", width, 2, 2)
            for at in (f"stages.{stage}.blocks.{k}" for k in range(depth)):
                y = self.norm(self.conv(x, f"{at}.conv_dw", width, 7, 1, 3, width), f"{at}.norm")
                y = self.conv(y, f"{at}.mlp.fc1", 2 * width, 1)  # timm has filters here in some sizes
                y = self.dense(y * ndtr(y), f"{at}.mlp.fc2", width)  # and matrices in others
                x = x + self.tensor(f"{at}.gamma", width) * y
        return self.dense(self.norm(x.mean((1, 2)), "head.norm"), "head.fc", 5)

    def __call__(self, x):
        return (self.convnext if "convnext" in self.kind else self.resnet)(x.astype(np.float64))


def publish(folder, kind="resnet18", edit=lambda tensors: None, **config):
    reference = Reference(kind)
    reference(IMAGES)
    edit(reference.tensors)
    folder.mkdir(exist_ok=True)
    save_file(reference.tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": kind, "pretrained_cfg": INPUTS} | config))
    return reference


def answers(net, x=IMAGES):
    net.build(tf.constant(x), np.random.default_rng(0))
    return net(tf.constant(x), training=False).numpy()


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * np.abs(theirs).max())


def assert_refused(name, message):
    with pytest.raises(UserError, match=message) as refusal:
        pretrained.load(name)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("kind", KINDS)
def test_logits_follow_the_formulas_in_colour_and_in_grey(tmp_path, kind):
    reference, grey = publish(tmp_path, kind), IMAGES[:, :33, :32, :1]
    assert_close(answers(pretrained.load(tmp_path)), reference(IMAGES))
    assert_close(answers(pretrained.load(tmp_path), grey), reference(grey.repeat(3, -1)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_head_sits_on_the_published_features_and_every_weight_gets_a_gradient(tmp_path, kind):
    publish(tmp_path, kind)
    net = pretrained.load(tmp_path, classes=3)
    features = answers(nn.Sequential(*pretrained.load(tmp_path).layers[:-1]))
    assert_close(answers(net), features @ net.layers[-1].w.numpy())
    with tf.GradientTape() as tape:
        loss = nn.cross_entropy(net(tf.constant(IMAGES), training=True), tf.one_hot([0, 2], 3))
    assert all(np.isfinite(g).all() and np.any(g) for g in tape.gradient(loss, net.trainable_variables))


def test_weights_survive_cutting_freezing_and_building_again(tmp_path):
    reference = publish(tmp_path)
    layers = pretrained.load(tmp_path).layers
    assert len(layers) == 7
    for front in (nn.Frozen, nn.Sequential):
        net = nn.Sequential(front(*layers[:3]), *layers[3:])
        assert_close(answers(net), reference(IMAGES))
        for v in net.variables:
            v.assign(2 * v)


def test_a_cut_that_changes_a_layers_channels_is_refused(tmp_path):
    publish(tmp_path)
    layers = pretrained.load(tmp_path).layers
    with pytest.raises(UserError, match=r"layer3.0.conv1.weight has shape \(3, 3, 6, 8\)"):
        answers(nn.Sequential(*layers[:2], *layers[3:]))


def test_a_network_carries_its_input_size_and_normalizer(tmp_path):
    publish(tmp_path)
    net = pretrained.load(tmp_path)
    assert (net.image_size, net.crop_share) == ((40, 36), 0.9)
    assert_close([net.mean, net.deviation], [[51, 102, 153], [25.5, 51, 102]])
    assert_close(net.normalizer(np.full((1, 1, 1, 1), 102, np.uint8)), [[[[2, 0, -0.5]]]])


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_weights_in_half_precision_load(tmp_path, dtype):
    reference = publish(
        tmp_path, edit=lambda t: t.update({k: w.astype(dtype.as_numpy_dtype) for k, w in t.items()})
    )
    reference.tensors = {key: w.astype(np.float64) for key, w in reference.tensors.items()}
    assert_close(answers(pretrained.load(tmp_path)), reference(IMAGES))


@pytest.mark.parametrize("kind", KINDS)
def test_a_recorded_network_is_built_again_with_no_file(tmp_path, kind):
    folder, known = tmp_path / "weights", {}
    expected = publish(folder, kind)(IMAGES)
    with pretrained.recording(known):
        first, second = pretrained.load(folder), pretrained.load(folder)
    assert_close([answers(first), answers(second)], [expected] * 2)
    shutil.rmtree(folder)
    for name in (folder, tmp_path / "run" / "code" / "weights"):
        with pretrained.recording(json.loads(json.dumps(known))):
            again = pretrained.load(name)
        assert not answers(again).any() and again.architecture == first.architecture
        for placeholder, v in zip(again.variables, first.variables, strict=True):
            placeholder.assign(v)
        assert_close(again(tf.constant(IMAGES), training=False), expected)
    assert_refused(folder, "there is no folder")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "resnetblur18"}, "is a resnetblur18, which is not supported"),
        ({"architecture": "convnext_xxlarge"}, "not supported"),
        ({"architecture": "convnext_atto"}, "lacks the stem.0"),
        ({"model_args": {"layers": [1, 2, 1, 1], "act_layer": "silu"}}, "with act_layer=silu"),
        ({"global_pool": "max"}, "with global_pool=max"),
        ({"pretrained_cfg": None}, "not as timm writes it"),
        ({"edit": lambda t: t.pop("layer2.1.bn2.running_var")}, "lacks the layer2.1.bn2.running_var"),
        ({"edit": lambda t: t.update({"layer1.0.se.fc1.bias": t["fc.bias"]})}, "holds layer1.0.se.fc1.bias"),
        ({"edit": lambda t: (t.pop("fc.bias"), t.pop("fc.weight"))}, "without a head.*classes=K"),
        ({"edit": lambda t: t["fc.bias"].fill(np.nan)}, "damaged .*not finite"),
    ],
)
def test_what_we_cannot_build_faithfully_is_refused(tmp_path, changes, message):
    publish(tmp_path, **changes)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(tmp_path, file):
    publish(tmp_path)
    content = (tmp_path / file).read_bytes()
    for damaged in (b"", content[:-9], b"<html>\nSign in\n</html>"):
        (tmp_path / file).write_bytes(damaged)
        assert_refused(tmp_path, f"{file} is damaged .* Copy it")
    (tmp_path / file).unlink()
    assert_refused(tmp_path, f"holds no {file}")


class Hub(BaseHTTPRequestHandler):
    """Serves the files of timm/tiny. The model timm/busy is out of order."""

    def do_HEAD(self):
        _, _, model, _, _, file = self.path.split("/")
        self.server.asked.append(file)
        if model != "tiny":
            self.send_error(503 if model == "busy" else 404)
            return b""
        content = (self.server.folder / file).read_bytes()
        self.send_response(200)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", 40 * "a")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def point_at(port, monkeypatch):
    template = f"http://127.0.0.1:{port}" + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked = tmp_path / "served", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(server.server_port, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_and_then_asks_nothing(hub):
    expected = publish(hub.folder)(IMAGES)
    assert_close(answers(pretrained.load("timm/tiny")), expected)
    hub.asked.clear()
    assert_close(answers(pretrained.load("tiny")), expected)
    assert not hub.asked


def test_a_flipped_bit_in_the_cache_is_found(hub, tmp_path):
    publish(hub.folder)
    pretrained.load("timm/tiny")
    [path] = (tmp_path / "cache").rglob("model.safetensors")
    if not path.is_symlink():
        pytest.skip("without links, the cache keeps no checksum")
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    assert_refused("timm/tiny", r"wrong checksum.*hf download timm/tiny model.safetensors --force-download")


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    publish(hub.folder, architecture="vit_tiny_patch16_224")
    assert_refused("timm/tiny", "not supported")
    assert set(hub.asked) == {"config.json"}


def test_an_unknown_name_a_failing_hub_and_no_network_each_give_one_line(hub, monkeypatch, capfd):
    assert_refused("timm/resnet19", "neither a folder nor a model.*Check the name")
    assert_refused("timm/busy", r"cannot download timm/busy \(HTTP 503\)")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1], monkeypatch)
        assert_refused("timm/tiny", "cannot download timm/tiny .*Check the network")
    assert capfd.readouterr() == ("", "")
