"""Runs writes and removals in order on one thread, while training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """Once a task has failed, those behind it are dropped: rotation must not delete the last good checkpoint."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._tasks: deque[Future] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._tasks

    def submit(self, task: Callable[[], None]) -> None:
        before = self._tasks[-1] if self._tasks else None

        def run() -> None:
            if before is not None:
                before.result()
            task()

        self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._tasks.append(self._thread.submit(run))

    def check(self) -> None:
        """Raise the error of a task that has failed, without waiting."""
        if self._tasks and (self._tasks[-1].done() or any(task.done() and task.exception() for task in self._tasks)):
            self.wait()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()
            last, self._thread, self._tasks = self._tasks[-1], None, deque()
            last.result()
