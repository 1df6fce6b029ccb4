"""How one step is cut into jobs for the cores: by images, by rows of an image, or by filters.

Each way repeats something. Every group of images reads the weights, and has its own copy of their gradient.
Every part of the filters reads the images. So wide layers are cut by filters, and all others by images.
"""

import functools
import math
from typing import NamedTuple

# Costs are counted in multiplications.
JOB = 2**16  # to hand a job to another core
SHARED = 2  # to pass an element from core to core, and not on within one core's cache
WASTE = 1.25  # cores stay idle, where using them would multiply the work by more than this


class Cost(NamedTuple):
    work: float  # for the whole batch, with nothing done twice
    weights: float = 0  # again for each chunk of images, and each part of its rows
    images: float = 0  # again for each part of the filters
    elements: int = 0  # of the images that it reads and writes
    fewest: float = 1  # how many images it needs at once to be efficient
    rows: int = 1  # the most parts of one image
    panels: int = 1  # the most parts of the filters


class Split(NamedTuple):
    groups: int  # of images
    parts: tuple[int, int]  # of each group: by rows, and by filters


def even_parts(total: int, count: int) -> list[int]:
    return [total * (k + 1) // count - total * k // count for k in range(count)]


def work_and_time(cost: Cost, batch: int, split: Split) -> tuple[float, float]:
    """What all cores do together, and what the busiest does."""
    groups, (rows, panels) = split
    work = cost.work + cost.weights * max(groups * rows, batch / cost.fewest) + cost.images * panels
    work += SHARED * cost.elements * (split.parts != (1, 1))
    cuts = (batch, groups), (cost.rows, rows), (cost.panels, panels)
    busiest = math.prod(math.ceil(total / count) / total for total, count in cuts)
    return work, work * busiest + JOB * math.log2(groups * rows * panels)


@functools.cache
def best_split(cost: Cost, batch: int, cores: int) -> Split:
    """A step on whole tensors counts as a batch of one."""
    by_images = Split(min(batch, cores), (1, 1))
    if batch >= cost.fewest * by_images.groups and cores < 2 * batch:
        return by_images
    counts = sorted({math.ceil(cores / k) for k in range(1, cores + 1)} | {by_images.groups}, reverse=True)
    splits = {
        split: work_and_time(cost, batch, split)
        for groups in (counts if cost.weights else [by_images.groups])
        for rows in (counts if groups == batch else [1])
        for panels in counts
        if groups <= batch and rows <= cost.rows and panels <= cost.panels and groups * rows * panels <= cores
        for split in [Split(groups, (rows, panels))]
    }
    least = min(work for work, _ in splits.values())
    return min((s for s, (work, _) in splits.items() if work <= WASTE * least), key=lambda s: splits[s][1])
