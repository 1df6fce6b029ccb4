"""At inference an image's output, and its loss, must depend on that image alone."""

import numpy as np

from cnn_raw.analysis.checks.specimen import Specimen, Subject, innermost, relative_error
from cnn_raw.engine.build import make_loss, short_name

TOLERANCE = 1e-4


def check_inference(subject: Subject) -> list[str]:
    specimen, faults = Specimen(subject), []
    for call in specimen.calls(training=False):
        if call.input.shape[:1] != call.output.shape[:1] or call.input.shape[:1] != specimen.x.shape[:1]:
            continue  # not a batch: a part that its block uses in some other way
        before = [v.numpy() for v in call.layer.variables]
        first, again = (call.layer(call.input, training=False, seed=None) for _ in range(2))
        alone = call.layer(call.input[-1:], training=False, seed=None)
        changed = [v for v, old in zip(call.layer.variables, before, strict=True) if np.any(v != old)]
        if changed:
            faults.append((call, f"inference changes its variable {short_name(changed[0])}"))
        elif relative_error(again, first) > TOLERANCE:
            faults.append((call, "the same batch gives another output each time"))
        elif relative_error(np.concatenate([again[:-1], alone]), again) > TOLERANCE:
            faults.append((call, f"an image gives another output alone than in a batch of {len(again)}"))
    return innermost(faults) + loss_faults(subject, specimen)


def loss_faults(subject: Subject, specimen: Specimen) -> list[str]:
    """A sum that lacks its axis is broadcast back to [N], and so passes for a loss of each example."""
    loss, logits = make_loss(subject.recipe), specimen.noise(specimen.targets)
    together, apart = loss(logits, specimen.targets)[-2:], loss(logits[-2:], specimen.targets[-2:])
    if relative_error(apart, together) > TOLERANCE:
        return ["the loss: an example's value depends on the rest of the batch. Does a sum lack its axis?"]
    return []
