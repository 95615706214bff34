"""Runs asynchronous checkpoint saves and deletions in order on one thread, while training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent import futures


class Background:
    """A queue of checkpoint saves and deletions, which one thread runs in order.

    A failure drops the later tasks, so that an old checkpoint is not deleted when the new one could not be written.
    """

    def __init__(self) -> None:
        self._thread: futures.ThreadPoolExecutor | None = None
        self._tasks: deque[futures.Future] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    @property
    def has_failed(self) -> bool:
        return any(task.done() and task.exception() for task in self._tasks)

    def submit(self, task: Callable[[], None]) -> None:
        before = self._tasks[-1] if self._tasks else None

        def run() -> None:
            if before is not None:
                before.result()
            task()

        self._thread = self._thread or futures.ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._tasks.append(self._thread.submit(run))

    def ends_within(self, seconds: float) -> bool:
        return not futures.wait(self._tasks, seconds).not_done

    def wait(self) -> None:
        """Wait for all tasks, and raise the error of one that has failed."""
        if self._thread is not None:
            self._thread.shutdown()
            last, self._thread, self._tasks = self._tasks[-1], None, deque()
            last.result()

    def abandon(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False, cancel_futures=True)
            self._thread, self._tasks = None, deque()
