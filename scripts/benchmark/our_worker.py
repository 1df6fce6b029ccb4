"""The process that times cnn_raw's inference on a saved run."""

import functools

import numpy as np
from timing import calls_a_second, cores, images_a_second, serve

import cnn_raw


@functools.lru_cache(1)
def opened(path: str):
    """The run and its test images, with every function already traced."""
    run = cnn_raw.load_run(path, trust_code=True)
    images = run.dataset().test.images
    run.predict(images)
    return run, images


def predict(path: str) -> float:
    run, images = opened(path)
    return images_a_second(lambda: run.predict(images), len(images))


def evaluate(path: str) -> float:
    run, images = opened(path)
    from cnn_raw.analysis.evaluation import evaluate_run

    return images_a_second(lambda: str(evaluate_run(run)), len(images))


def predict_one(path: str) -> float:
    run, images = opened(path)
    return calls_a_second(lambda: run.predict(images[:1]))


def onnxruntime_one(path: str) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(path, options)
    (given,) = session.get_inputs()
    image = np.random.default_rng(0).integers(256, size=(1, *given.shape[1:]), dtype=np.uint8)
    return calls_a_second(lambda: session.run(None, {given.name: image}))


if __name__ == "__main__":
    serve(predict, evaluate, predict_one, onnxruntime_one)
