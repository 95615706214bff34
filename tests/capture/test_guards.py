"""A guard watches the code of the call alone, so that all ranks come to the same answer."""

import gc
import threading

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


def test_threads_that_come_and_go_are_not_watched():
    guard, done = Guard([], []), threading.Event()
    with guard.watching():
        threading.current_thread()  # as a log record does
    (thread := threading.Thread(target=done.wait)).start()
    holds = guard.holds()
    done.set()
    thread.join()
    assert holds
