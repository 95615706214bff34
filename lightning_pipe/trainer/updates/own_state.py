"""An optimizer has only the state of its rank's weights. A script that reads it is told so."""

import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any

from torch.optim import Optimizer

from lightning_pipe.comm import Topology
from lightning_pipe.weights.store.store import store_of


def warn_of_partial_state(optimizers: list[Optimizer], topology: Topology) -> None:
    """Whenever the script asks for their `state_dict`."""
    store = store_of(topology)

    def warn(optimizer: Optimizer) -> None:
        if store.is_open and not topology.closed and optimizer.state:
            warnings.warn(
                f"This `state_dict` of {type(optimizer).__name__} has only the state of rank {topology.world.rank}'s "
                "weights. To save all of it, call `trainer.save_checkpoint` on all ranks.",
                stacklevel=1,
            )

    for optimizer in optimizers if topology.pipeline.size > 1 else ():
        with suppress(AttributeError):  # one that wraps another may take no hooks
            optimizer.register_state_dict_pre_hook(warn)


class _OwnState(MutableMapping):
    """An optimizer's state, which calls `on_read` before anything is read from it."""

    def __init__(self, state: Any, on_read: Callable[[], None]) -> None:
        self.state, self._on_read = state, on_read

    def _read(self) -> Any:
        self._on_read()
        return self.state

    def __getitem__(self, key: Any) -> Any:
        return self._read()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self.state)

    def __contains__(self, key: Any) -> bool:
        return key in self._read()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.state[key]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._read().get(key, default)

    def pop(self, *args: Any) -> Any:
        return self.state.pop(*args)

    def clear(self) -> None:
        self.state.clear()


@contextmanager
def warning_of_state_reads(optimizers: list[Optimizer], topology: Topology) -> Iterator[None]:
    """Around a hook of the script."""
    store = store_of(topology)

    def warn() -> None:
        if store.is_open:
            warnings.warn(
                f"`optimizer.state` has only the state of rank {topology.world.rank}'s weights, so what this hook "
                "reads from it covers a part of the model. Changes that every rank makes to its own state are right.",
                stacklevel=1,
            )

    tables = [vars(each) for each in optimizers if topology.pipeline.size > 1]
    tables = [table for table in tables if isinstance(table.get("state"), dict) and table["state"]]
    for table in tables:
        table["state"] = _OwnState(table["state"], warn)
    try:
        yield
    finally:
        for table in tables:
            if isinstance(table["state"], _OwnState):
                table["state"] = table["state"].state
