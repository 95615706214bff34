"""Lets `training_step` skip a batch by returning None. Lightning refuses that wherever there are several ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_pipe.compat.lightning import Trainer
from lightning_pipe.patching import replaced

SKIPPED = object()  # in place of None, from the ranks of a single replica, which all have the same result


@contextmanager
def allowing_skips(trainer: Trainer) -> Iterator[None]:
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    own = loop.output_result_cls

    class Result(own):  # type: ignore[valid-type, misc]
        @classmethod
        def from_training_step_output(cls, output: Any, *rest: Any) -> Any:
            return own.from_training_step_output(None if output is SKIPPED else output, *rest)

    with replaced(loop, "output_result_cls", Result):
        yield
