"""What the operations of a function became, and where its time goes."""

import ctypes
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from cnn_raw.kernels.graph.nodes import Form, Formula, Kernel, Plain, Scatter, Shape
from cnn_raw.kernels.graph.schedule import Step, domain, each_step
from cnn_raw.kernels.loops.winograd import Tiling
from cnn_raw.kernels.rewriting import Rewrite

REST = "TensorFlow's own operations"


class Line(NamedTuple):
    how: str  # the name of the loops; or "plain"; or "shared", which is plain on each core's share
    what: str  # the operations that it does
    shape: Shape | None  # of its result, or of the loop
    scopes: tuple[str, ...]  # the `tf.name_scope`s of those operations
    milliseconds: float | None  # of processor time, on all cores together. Only loops are timed one by one


class Stopwatch:
    """Functions that passes call between their steps. Each charges the time since the last to its step."""

    def __init__(self) -> None:
        self.seconds: dict[Step | None, float] = defaultdict(float)
        self.last: dict[int, float] = {}
        self.callback = functools.cache(lambda step: ctypes.CFUNCTYPE(None)(lambda: self.charge(step)))

    def charge(self, step: Step | None) -> None:
        thread, now = threading.get_ident(), time.thread_time()
        self.seconds[step] += now - self.last.get(thread, now)
        self.last[thread] = time.thread_time()

    def address(self, step: Step | None) -> int:
        return int(ctypes.cast(self.callback(step), ctypes.c_void_p).value or 0)


def explain(function: Callable, arguments: tuple, runs: int) -> list[Line]:
    watch, rewrites = Stopwatch(), []

    def timed(*arguments: object) -> object:
        rewrites.append(
            Rewrite(tf.function(function, autograph=False).get_concrete_function(*arguments), arguments)
        )
        return rewrites[-1].function(watch.address)()

    with tf.device("/CPU:0"):
        fast = tf.function(timed, autograph=False).get_concrete_function(*arguments)
    if not runs:
        return list(lines(rewrites[-1], {}))
    fast(*arguments)
    watch.seconds.clear()
    start = time.process_time()
    for _ in range(runs):
        fast(*arguments)
    total = 1000 * (time.process_time() - start) / runs
    times = {step: 1000 * seconds / runs for step, seconds in watch.seconds.items() if step}
    return [*lines(rewrites[-1], times), Line("rest", REST, None, (), max(total - sum(times.values()), 0))]


def lines(rewrite: Rewrite, times: dict[Step, float]) -> Iterator[Line]:
    """In the order in which they run. Plain operations are listed only if they take images."""
    reasons = dict(rewrite.left_plain())
    for step in each_step(rewrite.order):
        first = step.results[0]
        computed = (
            n for n in (*step.inside, *step.results) if isinstance(n, Formula | Scatter | Kernel | Plain)
        )
        ops = list(dict.fromkeys(filter(None, map(rewrite.plan.origins.get, computed))))
        what = " ".join(op.type for op in ops)
        scopes = tuple(dict.fromkeys(op.name.rpartition("/")[0] for op in ops))
        if isinstance(first, Kernel):
            if isinstance(first.settings, Tiling):
                what += " in {}x{} tiles".format(*first.settings.tile)
            yield Line(first.loops.__name__, what, first.shape, scopes, times.get(step))
        elif step.looped:
            yield Line("elementwise", what, domain(first).shape, scopes, times.get(step))
        elif isinstance(first, Plain) and first.form is not Form.WHOLE:
            yield Line("shared", what, first.shape, scopes, None)
        elif ops and ops[0] in reasons and rewrite.plan.replayed[ops[0]] is first:
            yield Line("plain", f"{what}, as {reasons[ops[0]]}", None, scopes, None)
