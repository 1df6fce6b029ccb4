"""What a training step would do on more cores than this machine has. Run it idle, on Linux.

    python scripts/many_cores.py [--recipes resnet20 fast] [--cores 1 2 8 16 64] [--data cifar10]

For each number of cores, the step is planned for that many. One real core then runs the plan and times every
job. The simulation deals those jobs to the cores as the team would, round by round, and adds all the time
that was spent outside them: Python and TensorFlow's own operations. It ignores memory bandwidth, and what it
takes to move data between the cores' caches. Where the machine has the cores, the real time stands beside it.
Times are milliseconds a step.
"""

import argparse
import heapq
import json
import os
import resource
import statistics
import subprocess
import sys
import time

BARRIER = 2e-6  # seconds for all cores to learn that a round has ended: assumed, not measured
RUNS = 7


def simulated(segments, seconds, cores):
    """The time of the rounds, if each job goes to the core that is free first."""
    total = 0
    for passes in (passes for segment in segments for passes in segment):
        busy = [0.0] * cores
        for one in passes:
            for job in sum(seconds[step] for step in one.steps):
                heapq.heapreplace(busy, busy[0] + job)
        total += max(busy) + BARRIER * (cores > 1)
    return total


def measure(recipe, data, alone):
    """Runs in a process of its own. `alone` leaves all the jobs to one thread."""
    from cnn_raw import startup

    startup.import_tensorflow()
    import numpy as np
    import tensorflow as tf

    from cnn_raw.analysis.kernel_table import last_step
    from cnn_raw.engine.devices import run_graph
    from cnn_raw.kernels.explanation import Timed
    from cnn_raw.recipes.saving import find_recipe

    os.cpu_count = startup.cores  # so that the team has a member for each core, as it would there
    if alone:
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.threading.set_intra_op_parallelism_threads(1)
    trainer, batch = last_step(find_recipe(recipe, None, False).replace(data=data))
    step = Timed(trainer.learn, tuple(batch))
    step.run = lambda: run_graph(step.graph, batch)  # as the training loop calls it
    step.run()
    totals, jobs = zip(*(step.measure() for _ in range(RUNS)), strict=True)
    seconds = {key: np.median([run[key] for run in jobs], 0) for key in jobs[0]}
    outside = statistics.median(
        t - sum(s.sum() for s in run.values()) for t, run in zip(totals, jobs, strict=True)
    )
    feeding, rows = [], trainer.shuffle(0)[0]
    for _ in range(RUNS):
        start = time.perf_counter()
        trainer.feed.batch(trainer.feed.steps - 1, rows)
        feeding.append(time.perf_counter() - start)
    segments = [item for item in step.rewrite.order if isinstance(item, list)]
    return {
        "step": statistics.median(totals),
        "simulated": outside + simulated(segments, seconds, startup.cores()),
        "outside": outside,
        "feed": statistics.median(feeding),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def in_new_process(recipe, data, cores, alone):
    allowed = sorted(os.sched_getaffinity(0))[: 1 if alone else cores]
    done = subprocess.run(
        [sys.executable, __file__, "--measure", json.dumps([recipe, data, alone])],
        env=os.environ | {"CNN_RAW_CORES": str(cores)},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--recipes", nargs="+", default=["resnet20", "fast"])
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2, 8, 16, 64])
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        print(json.dumps(measure(*json.loads(flags.measure))))
        return
    print("| Recipe | Cores | Work | Outside the jobs | Feed | Simulated | Real | Speed-up | Peak MB |")
    print("| --- " * 9 + "|")
    for recipe in flags.recipes:
        first = None
        for cores in flags.cores:
            one = in_new_process(recipe, flags.data, cores, alone=True)
            team = in_new_process(recipe, flags.data, cores, alone=False)  # each thread has its workspace
            real = f"{1000 * team['step']:.1f}" if cores <= len(os.sched_getaffinity(0)) else ""
            # The next batch is prepared meanwhile, on one thread, which takes its time from the cores.
            seconds = max(one["simulated"] + one["feed"] / cores, one["feed"])
            first = first or seconds
            times = (f"{1000 * one[key]:.1f}" for key in ("step", "outside", "feed", "simulated"))
            print(
                "|",
                *(
                    f"{cell} |"
                    for cell in (recipe, cores, *times, real, f"{first / seconds:.1f}", team["memory"])
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
