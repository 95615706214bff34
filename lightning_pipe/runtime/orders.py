"""Messages for the user on how a step is pipelined, and on what has ruled out a faster order of microbatches."""

from collections.abc import Callable

from lightning_pipe.graph.ir import Node
from lightning_pipe.options import MICROBATCHES_PER_RANK
from lightning_pipe.runtime.program import Phase, Program


def describe_order(program: Program, rows: int, schedule_name: Callable[[Phase], str]) -> str | None:
    """A phrase for the user on how a program runs its microbatches, and which barrier slows it, if any.

    None if there is nothing to say, as for a program that applies no weights.
    """
    phases, barrier = [each for each in program.phases if each.has_model], program.barrier
    if not phases or rows < 2:
        return None
    is_split = any(each.count > 1 for each in phases)
    if barrier is None:
        if program.main is None or not is_split:
            return None
        return f"runs on microbatches, under the schedule {schedule_name(program.main)}"
    if not is_split:
        return f"runs one stage after the other, because {_cause(barrier)}" if program.graph.wanted > 1 else None
    if not any(each.learns for each in phases):
        return f"joins its microbatches on the way, because {_cause(barrier)}"
    return f"keeps the activations of all microbatches until the backward pass, because {_cause(barrier)}"


def _cause(node: Node) -> str:
    if any(each.hooks for each in (*node.ins, *node.outs)):
        return f"a hook needs the whole gradient at {node}"
    if node.call is None:
        return f"{node} needs all rows at once"
    reason = node.form.obstacle or node.form.cache.get("reason") or "its rows could not be followed"
    return f"{node} needs all rows at once: {reason}"


def describe_idling(ranks: int, most: int, rows: int, microbatches: int, window: int) -> str | None:
    """Advice for the user if there are fewer microbatches than ranks, so that most are idle. Otherwise None.

    `most` is the largest count that a schedule has had, and `microbatches` the count asked for. `rows` is the batch
    size, and `window` the count of accumulated batches.
    """
    if not 0 < most < ranks or min(rows, microbatches) >= ranks:
        return None
    full = MICROBATCHES_PER_RANK * ranks
    remedies = [f"use batches of {full} rows or more"] * (rows < ranks)
    remedies += [f"set num_microbatches to {full} or to 'auto'"] * (microbatches < ranks)
    text = f"The pipeline is idle most of the time: its {ranks} ranks get {most} microbatch(es) at once."
    if window > 1 and most <= min(rows, microbatches):
        text += (
            " Accumulated batches share a schedule only while neither the step nor a hook uses their results, "
            "gradients or weights."
        )
    return f"{text} To fill it, {' and '.join(remedies)}."
