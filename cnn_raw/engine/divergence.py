"""Finds where a value first stopped being finite. Steps are repeatable, so it takes them again, slowly."""

from collections.abc import Mapping
from functools import partial
from itertools import islice

import numpy as np

from cnn_raw.engine import checkpoint
from cnn_raw.engine.feed import Batch
from cnn_raw.engine.loop import Trainer
from cnn_raw.engine.probe import trace_gradients, trace_layers
from cnn_raw.errors import UserError


class Diverged(UserError):
    """The loss or a weight stopped being finite. The message names the step and the layer."""

    def __init__(self, step: int, epoch: int, place: str) -> None:
        super().__init__(
            f"training diverged at step {step} (epoch {epoch}): the first non-finite value is in {place}. "
            "The last good checkpoint is kept. Try a lower --learning_rate, --warmup or --clip_norm"
        )


def finite(value: object) -> bool:
    return bool(np.isfinite(np.asarray(value)).all())


def is_finite(trainer: Trainer, loss: object) -> bool:
    """Whether the loss is, and all the variables that a step can change. Waits for the device."""
    return finite(loss) and all(finite(v.numpy()) for v in trainer.learner.network.variables)


def diagnose(trainer: Trainer, files: Mapping[str, bytes], start: int, stop: int) -> Diverged:
    """Replays from the checkpoint `files`, which was saved after `start` steps. Steps count from 1 here."""
    steps = trainer.feed.steps_per_epoch
    place = first_bad_variable(trainer)  # all that can be said if the replay differs, as it may on a GPU
    state = trainer.learner.state  # the first step may have added to it
    checkpoint.restore("latest", files, {name: state[name] for name in checkpoint.names("latest", files)})
    step = start
    while step < stop:
        epoch = step // steps
        for batch in islice(trainer.feed.batches(trainer.shuffle(epoch), step), stop - step):
            trainer.validator.copy_weights(averaged=False)  # the weights before the step
            step += 1
            if not is_finite(trainer, trainer.step(batch)["train_loss"]):
                return Diverged(
                    step, epoch + 1, first_bad_tensor(trainer, batch) or first_bad_variable(trainer)
                )
    return Diverged(stop, epoch + 1, place)


def first_bad_variable(trainer: Trainer) -> str:
    for name, variable in trainer.learner.model_variables().items():
        if not finite(variable.numpy()):
            return f"layer {name} after the update"
    return f"the loss, or a layer's output in {trainer.recipe.precision}"


def first_bad_tensor(trainer: Trainer, batch: Batch) -> str | None:
    """Follows the step: the batch, each layer's output and statistics, the loss, then back down."""
    if not (finite(batch.x) and finite(batch.targets)):
        return "the batch, before the first layer"
    model, loss = trainer.validator.scorer.model, partial(trainer.learner.loss, targets=batch.targets)
    logits, calls = trace_layers(model, batch.x, training=True, seed=batch.seed)
    for call in calls:
        if not finite(call.output):
            return f"the output of layer {call.name}"
        if not all(map(finite, call.layer.variables)):
            return f"the statistics of layer {call.name}"
    if not finite(loss(logits)):
        return "the loss" + "".join(f", after layer {call.name}" for call in calls[-1:])
    above = "the loss"
    for call, gradient in reversed(trace_gradients(model, batch.x, loss, training=True, seed=batch.seed)):
        if not finite(gradient):
            return f"the gradient of {above}"
        above = f"layer {call.name}"
    return None


def diagnose_validation(trainer: Trainer, step: int, epoch: int) -> Diverged:
    """For weights that are finite, but too large to classify with."""
    classifier, images = (
        trainer.validator.classifier,
        (trainer.dataset.val or trainer.dataset.train).spread(32).images,
    )
    _, calls = trace_layers(classifier.model, classifier.normalize(images), training=False)
    bad = (call for call in calls if not all(map(finite, [call.output, *call.layer.variables])))
    return Diverged(
        step, epoch, next((f"layer {call.name}, in validation" for call in bad), "the validation loss")
    )
