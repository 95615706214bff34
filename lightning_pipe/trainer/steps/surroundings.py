"""What a step can reach through the Trainer: state that it may change, and loggers that it may write to."""

import dis
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import CodeType, ModuleType
from typing import Any, Literal

from torch import nn

from lightning_pipe.compat.internals import forward_hooks
from lightning_pipe.compat.lightning import LightningModule, is_overridden
from lightning_pipe.compat.lightning_internals import running_loaders
from lightning_pipe.patching import replaced
from lightning_pipe.replay.views import AttributesOf
from lightning_pipe.rows.doubt import is_library
from lightning_pipe.rows.reach import (
    Globals,
    Survey,
    is_opaque_iterator,
    is_scripts_function,
    item_at,
    reach_of_hooks,
    surroundings_of,
    unbound,
)
from lightning_pipe.rows.witness import Outlet
from lightning_pipe.ways.errands import Errands
from lightning_pipe.ways.screens import Withhold
from lightning_pipe.ways.work import Surround

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_PLAIN = (int, float, list, dict)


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
        self._on_trainer = ["should_stop"]  # and what the script has put there
        self._errands = Errands()

    def look_at_submodules(self) -> None:
        """Too dear for every batch."""
        parts = list(self._module.modules())
        new = {id(hook): hook for part in parts for hook in forward_hooks(part) if id(hook) not in self._hooks}
        self._hooks |= new
        self._of_hooks += reach_of_hooks(new.values())
        self._with_iterators = [part for part in parts[1:] if any(map(is_opaque_iterator, vars(part).values()))]
        public = [(name, value) for name, value in vars(self._module.trainer).items() if name[0] != "_"]
        self._on_trainer = [name for name, value in public if isinstance(value, _PLAIN) and name != "callbacks"]
        holders = self._holders()
        kept = [item_at(*each) for each in Survey([self._module, *holders]).objects]
        kinds = {kind for each in (*parts, *holders, *kept) for kind in type(each).__mro__}
        self._errands.look_at([
            *(kind.__module__ for kind in kinds),
            *(each.__name__ for each in kept if isinstance(each, ModuleType)),
            *(each.table.get("__name__", "") for each in holders if isinstance(each, Globals)),
        ])  # fmt: skip

    def now(self, outlets: Sequence[Outlet]) -> Surround:
        holders = self._holders()
        found = Survey([self._module, *self._with_iterators, *holders])
        skipping = partial(self._errands.screened, found.objects)
        return Surround(outlets, holders, self._screening, found.iterators, found.writers, skipping)

    def _holders(self) -> list[object]:
        trainer: Any = self._module.trainer
        of_trainer = (
            AttributesOf(trainer, self._on_trainer),
            *(each.scheduler for each in trainer.lr_scheduler_configs),
            *(group for optimizer in trainer.optimizers for group in optimizer.param_groups),
        )
        return [*self._in_code, trainer.datamodule, *trainer.callbacks, of_trainer, *self._of_hooks]

    def hook_uses_batch(self, step: str, moment: Literal["start", "end"]) -> bool:
        """Whether a hook of the script's uses the batch that it is given before or after that step."""
        name, outputs = f"on_{step.removesuffix('_step').replace('training', 'train')}_batch_{moment}", moment == "end"
        owners = [(self._module, 1), *((each, 3) for each in self._module.trainer.callbacks)]  # type: ignore[attr-defined]
        hooks = [(unbound(inspect.unwrap(getattr(owner, name))), position + outputs) for owner, position in owners]
        return any(_uses(hook.__code__, position) for hook, position in hooks if is_scripts_function(hook))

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


def overridden_transfer_hook(module: LightningModule) -> str | None:
    owners = filter(None, (module, module.trainer.datamodule))  # type: ignore[attr-defined]
    return next((hook for owner in owners for hook in _TRANSFER_HOOKS if is_overridden(hook, owner)), None)


@cache
def _uses(code: CodeType, position: int) -> bool:
    """Whether the code uses that argument, or the `*args` that has it."""
    place = position if position < code.co_argcount else code.co_argcount + code.co_kwonlyargcount
    loaded = (each.argval for each in dis.get_instructions(code) if each.opcode in (*dis.haslocal, *dis.hasfree))
    names = {name for each in loaded for name in (each if isinstance(each, tuple) else [each])}
    return not names.isdisjoint(code.co_varnames[place : place + 1])
