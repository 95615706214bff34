"""The ranks that share a batch must draw the same, whatever generators the script has made."""

from collections.abc import Sequence

from lightning_pipe.comm import Topology
from lightning_pipe.replay.views import Draws
from lightning_pipe.rows.reach import survey
from lightning_pipe.trainer.data.feeding import from_reader


def share_generators(roots: Sequence[object], topology: Topology) -> None:
    """Those of the script's own, which it may have made without a seed. Collective over the ranks of a replica."""
    own = {(path, each.kind): each for path, each in survey(roots).items() if isinstance(each, Draws)}
    states = from_reader({key: each["state"] for key, each in own.items()}, topology)
    for key in own.keys() & states.keys():
        own[key]["state"] = states[key]
