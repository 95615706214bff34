"""Finds a pass that serves every rank, when their steps want different things, as where only rank 0 prints."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_pipe.capture.recorder import Recorder
from lightning_pipe.comm import Topology
from lightning_pipe.errors import PipeError
from lightning_pipe.graph.ir import Value, ancestors
from lightning_pipe.graph.job import Job
from lightning_pipe.runtime.agreement import Purpose, gather
from lightning_pipe.runtime.passes import Pass
from lightning_pipe.runtime.subgraphs import ValueHashes


@contextmanager
def negotiate(
    topology: Topology,
    recorder: Recorder,
    purposes: Sequence[Purpose],
    purpose: Purpose,
    wanted: Pass | None,
    needed: Sequence[Value],
    seed: Callable[[Value], Tensor] | None,
) -> Iterator[Pass]:
    """A context that yields one pass for all that the ranks' steps want, when that differs. Run it in the block.

    This rank wants the pass `wanted`, and cannot go on without the values `needed`. If `seed` gives a loss's starting
    gradient, the pass may run backward too. Collective over a replica's ranks.
    """
    names, job = ValueHashes(recorder), Job(()) if wanted is None else wanted.job
    for each in (*job.targets, *job.roots):
        names.name(each)
    graphs = gather(topology, (set(names.values), [names.of[each] for each in job.roots]))
    names.common = set.intersection(*(each for each, _ in graphs))
    losses = {tuple(each) for _, each in graphs if each}
    own = [each for each in job.targets if names.can_serialize(each)]
    kept = {each for each in job.targets[wanted.shared if wanted else 0 :] if names.is_common(each)}
    alone = next((each for each in needed if each not in own), None)
    obstacle = alone and str(next(node for node in ancestors([alone], names.is_common) if node.call))
    shared = [each for each in own if each not in kept]
    offers = gather(
        topology, (names.serialize(shared), sorted(names.of[each] for each in kept), obstacle, bool(shared))
    )
    if not any(each[3] or each[1] for each in offers):
        raise _stuck(purposes, [each[2] for each in offers], len(losses) > 1, job)
    rebuilt = [names.rebuild(each[0], topology.device) for each in offers]
    targets = list(dict.fromkeys(each for values in rebuilt for each in values))
    staying = [names.values[name][0] for name in sorted({name for each in offers for name in each[1]})]
    roots = [names.values[name][0] for name in next(iter(losses), ()) if name in names.common]
    is_guess = seed is not None and len(losses) == 1 and len(roots) == 1
    common = Job([*targets, *(each for each in staying if each not in targets)], roots if is_guess else ())
    if is_guess and any(each.grad for each in common.constants):
        common, is_guess = Job(common.targets), False
    yield Pass(common, len(targets), [seed(roots[0])] if seed and is_guess else (), is_guess)
    for value in common.targets:
        for twin in names.values[names.of[value]] if names.is_common(value) else ():
            twin.data, twin.holders, twin.kept = value.data, value.holders, value.kept
    for value, result in zip(shared, rebuilt[topology.tensor.rank * topology.pipeline.size + topology.pipeline.rank]):
        value.data = result.data


def _stuck(purposes: Sequence[Purpose], obstacles: Sequence[str | None], do_losses_differ: bool, job: Job) -> PipeError:
    if (rank := next((rank for rank, each in enumerate(obstacles) if each), None)) is not None:
        return PipeError(
            f"On pipeline rank {rank} the step calls {obstacles[rank]}, which on other ranks it does not, or does with "
            "other arguments. Make the call on every rank, or move it to a hook such as on_train_batch_end."
        )
    if do_losses_differ:
        return PipeError(
            "The loss differs between the ranks of a pipeline, so it depends on the rank, the clock or state that only "
            "some ranks have changed. Make it the same on every rank."
        )
    reached = ", ".join(f"{rank}: {each.name.lower()}" for rank, each in enumerate(purposes))
    return PipeError(
        f"The step has taken different ways on the ranks of a pipeline ({reached}). Call the same submodules, write to "
        "the same weights and return the same loss on every rank."
    )
