"""Numbers that units leave in their attributes, such as a count of dropped tokens. Every rank's hooks may read them."""

from collections.abc import Collection

from lightning_pipe.comm.objects import first_by_key
from lightning_pipe.plan.observer import Note
from lightning_pipe.weights.placement import Placement


def share_notes(notes: Collection[Note], placement: Placement) -> None:
    """Collective over the pipeline, if there are any. Call after a batch."""
    if not notes:
        return
    weights, part = placement.weights, placement.module.get_submodule
    own = {
        (path, name): vars(part(path))[name]
        for weight, path, name in notes
        if weights.holders[weight] == {weights.rank} and name in vars(part(path))
    }
    shared = placement.topology.pipeline.reduce_object(own, first_by_key, what="the attributes of submodules")
    for path, name in shared.keys() - own.keys():
        if vars(part(path)).get(name) != shared[path, name]:
            vars(part(path))[name] = shared[path, name]
