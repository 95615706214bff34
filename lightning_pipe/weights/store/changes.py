"""The log of the writes that one rank has made to weights in a hook, which `syncing.py` compares between ranks."""

import zlib
from typing import Any, NamedTuple

# The kinds of change, in the order of syncing. The first goes with a cell's key, the others with a `weight_id`.
VALUES, DATA, GRADIENT, TRAINABLE = KINDS = "values", "data", "grad", "requires_grad"
STATE = "state"  # begins the key of a cell of an optimizer's state, as GRADIENT does that of a gradient
WeightChange = tuple[str, Any]


class History(NamedTuple):
    """A digest of the writes that one rank has made to one tensor, by which ranks tell whether they made the same."""

    length: int = 0
    digest: int = 0
    may_differ: bool = False  # from the result of the same changes on another rank
    checksum: str | None = None  # of an assigned value that the store does not follow


def record(histories: dict[WeightChange, History], change: WeightChange, what: Any, may_differ: bool) -> None:
    length, digest, differed, _ = histories.get(change) or History()
    histories[change] = History(length + 1, zlib.crc32(repr(what).encode(), digest), differed or may_differ)
