"""What a step can reach through the Trainer: state that it may change, and loggers that it may write to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from lightning_pipe.compat.internals import forward_hooks
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.compat.lightning_internals import running_loaders
from lightning_pipe.patching import replaced
from lightning_pipe.replay.views import AttributesOf
from lightning_pipe.rows.doubt import is_library
from lightning_pipe.rows.reach import Survey, is_opaque_iterator, reach_of_hooks, surroundings_of
from lightning_pipe.rows.witness import Outlet
from lightning_pipe.ways.screens import Withhold
from lightning_pipe.ways.work import Surround


class _Nowhere:
    """Takes what is written to a logger's experiment."""

    def __getattr__(self, name: str) -> "_Nowhere":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Nowhere":
        return self

    __getitem__ = __setitem__ = __call__


class Surroundings:
    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._in_code = surroundings_of(kind for kind in type(module).__mro__[:-1] if not is_library(kind.__module__))
        self._hooks: dict[int, object] = {}
        self._of_hooks: list[object] = []  # it only grows, since holders are known by their position
        self._with_iterators: list[nn.Module] = []

    def look_at_submodules(self) -> None:
        """Too dear for every batch."""
        parts = list(self._module.modules())
        new = {id(hook): hook for part in parts for hook in forward_hooks(part) if id(hook) not in self._hooks}
        self._hooks |= new
        self._of_hooks += reach_of_hooks(new.values())
        self._with_iterators = [part for part in parts[1:] if any(map(is_opaque_iterator, vars(part).values()))]

    def now(self, outlets: Sequence[Outlet]) -> Surround:
        trainer: Any = self._module.trainer
        of_trainer = (
            AttributesOf(trainer, ["should_stop"]),
            *(each.scheduler for each in trainer.lr_scheduler_configs),
            *(group for optimizer in trainer.optimizers for group in optimizer.param_groups),
        )
        holders = [*self._in_code, trainer.datamodule, *trainer.callbacks, of_trainer, *self._of_hooks]
        found = Survey([self._module, *self._with_iterators, *holders])
        return Surround(outlets, holders, self._screening, found.iterators, found.writers)

    def of_steps_and_data(self) -> list[object]:
        """What a step, or the reading of a batch, may depend on without asking the Trainer for its callbacks."""
        trainer: Any = self._module.trainer
        datasets = [getattr(each, "dataset", None) for each in running_loaders(self._module).flattened]
        return [*self._in_code, trainer.datamodule, *datasets]

    @contextmanager
    def _screening(self, withhold: Withhold) -> Iterator[None]:
        def screened(original: Callable[..., Any]) -> Callable[..., Any]:
            def write(*args: Any, **kwargs: Any) -> Any:
                return _Nowhere() if withhold("the step writes to a logger") else original(*args, **kwargs)

            return write

        with ExitStack() as stack:
            for kind in {type(each) for each in self._module.trainer.loggers}:
                for name in (name for name in dir(kind) if name.startswith("log_") or name == "experiment"):
                    member = getattr(kind, name)
                    if name == "experiment" and isinstance(member, property) and member.fget is not None:
                        stack.enter_context(replaced(kind, name, member.getter(screened(member.fget))))
                    elif callable(member):
                        stack.enter_context(replaced(kind, name, screened(member)))
            yield
