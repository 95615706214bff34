"""What a step can reach through the Trainer: state that it may change, and loggers that it may write to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.compat.lightning_internals import running_loaders
from lightning_pipe.patching import replaced
from lightning_pipe.rows.doubt import is_library
from lightning_pipe.rows.kept import surroundings_of
from lightning_pipe.rows.witness import Outlet
from lightning_pipe.ways.work import Surround, Withhold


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

    def now(self, outlets: Sequence[Outlet]) -> Surround:
        trainer: Any = self._module.trainer
        return Surround(outlets, [*self._in_code, trainer.datamodule, *trainer.callbacks], self._screening)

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
