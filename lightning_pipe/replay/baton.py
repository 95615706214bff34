"""What one stage hands to the next: forward the tape and tensors, backward their gradients and the rest of the tape."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_pipe.replay.boundary import Parcel, loan_id
from lightning_pipe.replay.run import Run
from lightning_pipe.replay.tape import Pause
from lightning_pipe.replay.values import Value

# Plain data, and the tensors that it describes.
Baton = tuple[Any, Sequence[Tensor]]


def pack_forward(run: Run, stage: int) -> Baton:
    ranks, tape = run.ranks, run.tape
    unseen = stage + 1
    while unseen and ranks[unseen - 1] != ranks[stage + 1]:
        unseen -= 1
    if tape.end is not None:
        parcels = run.results
    elif run.skipped or tape.pause is None:
        parcels = list(run.boundary.inbox.values())
    else:
        parcels = _needed_later(run, stage, tape.pause) + _loans(run, stage, tape.pause)
    run.boundary.inbox.clear()
    generators = None if tape.end is not None else (run.draws.state, run.handed_host_state)
    header = tape.segments[unseen:], [parcel[:3] for parcel in parcels], generators, run.stalled, run.aborted
    return header, [parcel.tensor for parcel in parcels]


def _needed_later(run: Run, stage: int, pause: Pause) -> list[Parcel]:
    context, route = run.context, run.context.route
    on_route = stage + 1 < len(route.ranks) and run.ranks is route.ranks
    wanted = [context.values.by_id.get(identity) for identity in pause.signature[1]]
    if on_route:
        # What the route knows nothing about may be needed anywhere.
        wanted += [value for value in run.recorder.fresh if route.travels.get(value.id[1], stage + 1) > stage]
    # The handles keep the garbage collector off.
    sent = {value: handle for value in wanted if value is not None and value.real and (handle := value()) is not None}
    parcels = [run.boundary.pack(value) for value in sent]

    def is_spent(value: Value) -> bool:
        readers = route.readers.get(value.id[1])
        return readers is not None and context.weights.rank not in readers and value.microbatch == run.microbatch

    if on_route and not run.stalled:
        run.boundary.release(sent, context.device, is_spent)
    return parcels


def _loans(run: Run, stage: int, pause: Pause) -> list[Parcel]:
    parcels, weights = [], run.context.weights
    for name in pause.loans:
        identity = loan_id(run.microbatch, name)
        if identity in run.boundary.inbox:
            parcels.append(run.boundary.inbox[identity])
        elif weights.rank in weights.holders[name]:
            weight = weights.tensors[name]
            if weight.requires_grad:
                run.boundary.export(identity, weight, stage)
            parcels.append(Parcel(identity, stage, weight.requires_grad, weight.detach()))
    return parcels


def unpack_forward(run: Run, baton: Baton) -> None:
    (segments, labels, generators, run.stalled, run.aborted), tensors = baton
    _receive(run, segments, labels, tensors)
    if generators is not None:
        run.draws.state, run.handed_host_state = generators


def _receive(run: Run, segments: list[bytes], labels: list[tuple], tensors: Sequence[Tensor]) -> None:
    for segment in segments:
        run.tape.read(segment)
    parcels = [Parcel._make((*label, tensor)) for label, tensor in zip(labels, tensors)]
    run.boundary.inbox.update((parcel.id, parcel) for parcel in parcels)
    if run.tape.end is not None and not run.done:
        run.results = parcels


def pack_backward(run: Run, stage: int) -> Baton:
    if run.tape.end is None:
        return None, []
    gradients = dict(run.boundary.gradients)
    run.boundary.gradients.clear()
    # A rank gets the rest of the tape at its last stage, which is the first to go backward.
    informed = run.ranks[stage - 1] in run.ranks[stage:]
    segments, results = ([], []) if informed else (run.tape.segments[stage:], run.results)
    header = segments, [parcel[:3] for parcel in results], list(gradients)
    return header, [parcel.tensor for parcel in results] + list(gradients.values())


def unpack_backward(run: Run, baton: Baton) -> None:
    header, tensors = baton
    if header is None:
        return
    segments, labels, identities = header
    if segments:
        _receive(run, segments, labels, tensors)
    run.boundary.gradients.update(zip(identities, tensors[len(labels) :]))
