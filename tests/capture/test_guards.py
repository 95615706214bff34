"""A guard watches the code of the call alone, so that all ranks come to the same answer."""

import gc

from lightning_pipe.capture.guards import Guard

STREAM = iter(range(3))  # which no guard can watch


class Cycle:
    def __init__(self):
        self.own = self

    def __del__(self):
        next(STREAM, None)


def test_finalizers_are_not_watched():
    kept, guard = [Cycle()], Guard([], [])
    with guard.watching():
        kept.clear()
        gc.collect()
    assert guard.is_complete
    with guard.watching():
        Cycle.__del__(None)
    assert not guard.is_complete
