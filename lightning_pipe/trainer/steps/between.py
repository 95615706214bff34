"""Finds out whether what happens between two training steps keeps the second from running early."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_pipe.batch.microbatch import outline
from lightning_pipe.compat import internals
from lightning_pipe.compat.lightning import LightningModule
from lightning_pipe.compat.python import frame_at
from lightning_pipe.patching import replaced
from lightning_pipe.replay.operations import declared_writes, describe
from lightning_pipe.replay.scratch import ABSENT, Glance, contents, identical
from lightning_pipe.replay.views import Position
from lightning_pipe.rows.doubt import current_site, is_library, place_of
from lightning_pipe.rows.kept import as_table, put
from lightning_pipe.rows.reach import survey
from lightning_pipe.tree import Arguments

_HOOKS = ("on_train_batch_start", "on_train_batch_end")
# What the Trainer changes with every batch, and the ways to state that is not watched.
_PROGRESS = frozenset({
    "fit_loop", "is_last_batch", "callback_metrics", "logged_metrics", "progress_bar_metrics", "callbacks",
    "should_stop",
})  # fmt: skip
_ALIASES = ("grad", "data", "detach")


class Obstacle(NamedTuple):
    cause: str
    is_past_repair: bool = False  # a hook has seen or changed tensors, on which the later batches had run


class Interval(TorchFunctionMode):
    """From the end of one step to the start of the next that runs. As a function mode, it sees the script's hooks."""

    def __init__(self, module: LightningModule, holders: Sequence[object], read: set[str]) -> None:
        super().__init__()
        self._module, self._read, self._patches = module, read, ExitStack()
        for owner, name in scripts_hooks(module):
            holder = owner if name in vars(owner) else type(owner)
            self._patches.enter_context(replaced(holder, name, self._watched(getattr(holder, name))))
        inside_metrics = {id(part) for each in module.modules() if isinstance(each, Metric) for part in each.modules()}
        # The module comes last, so that what can be reached in another way too is not taken for its attribute alone.
        roots = [*holders, *(each for each in reversed(list(module.modules())) if id(each) not in inside_metrics)]
        self._root = len(roots) - 1
        self._containers = {path: each for path, each in survey(roots).items() if not isinstance(each, Position)}
        self._before = {path: contents(each) or [] for path, each in self._containers.items()}
        self._glance = Glance(self._containers.values())
        self._buffers = set(map(id, module.buffers()))
        self._state = {id(each) for items in self._before.values() for each in items if isinstance(each, Tensor)}
        self._state.update(map(id, module.parameters()))
        self._changed: list[Hashable] = []
        self._obstacle: Obstacle | None = None

    def _watched(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(hook)
        def call(*args: Any, **kwargs: Any) -> Any:
            batch = args[-2:-1]
            before = outline(batch)
            with self:
                result = hook(*args, **kwargs)
            if outline(batch) != before:
                self._obstacle = self._obstacle or Obstacle("a hook changes the batch")
            return result

        return call

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, operation = kwargs or {}, describe(func)
        given = {id(each) for each in Arguments(args, kwargs).tensors}
        if given.isdisjoint(self._state) or operation.asks_shape or operation.asks_device:
            return func(*args, **kwargs)
        written = Arguments(declared_writes(operation, args, kwargs), {}).tensors
        result = func(*args, **kwargs)
        is_alias = operation.name in _ALIASES or (type(result) is Tensor and internals.view_base(result) is not result)
        if is_alias or given & self._buffers or any(id(each) in self._state for each in written):
            cause = f"a hook uses gradients, buffers or the memory of weights ({place_of(current_site())})"
            self._obstacle = Obstacle(cause, is_past_repair=True)
        return result

    def close(self) -> None:
        self._patches.close()

    def obstacle(self) -> Obstacle | None:
        """What this rank has seen so far."""
        now = self._containers if self._glance.has_changed else {}
        self._changed = [path for path in now if not identical(contents(now[path]), self._before[path])]
        names = [name for path in self._changed for name in self._names(path)]
        return self._obstacle or (Obstacle(f"`{names[0]}` changes between two batches") if names else None)

    def _names(self, path: Any) -> list[Any]:
        """Of the changes in one container, those that a step may read."""
        container = self._containers[path]
        before, now = (as_table(container, items) for items in (self._before[path], contents(container) or []))
        keys = [key for key in before | now if not _is_equal(before.get(key, ABSENT), now.get(key, ABSENT))]
        if path[0] != self._root or path[1:] == ("<buffers>",) or "__dict__" in self._read:
            return list(path[1:2] or keys) if keys else []
        if len(path) == 1:
            return [key for key in keys if key in self._read]
        attributes = vars(self._module)
        return [name for name in self._read if keys and attributes.get(name, ABSENT) is attributes.get(path[1])]

    @contextmanager
    def undone(self) -> Iterator[None]:
        now = {path: contents(self._containers[path]) or [] for path in self._changed}
        for path in now:
            put(self._containers[path], self._before[path])
        yield
        for path, items in now.items():
            put(self._containers[path], items)


def _is_equal(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in (int, float, str) and first == second)


def scripts_hooks(module: LightningModule) -> list[tuple[object, str]]:
    """Those that run between two steps. Lightning's own change nothing that a step reads."""
    owners = module, *module.trainer.callbacks  # type: ignore[attr-defined]
    modules = {(id(each), name): getattr(getattr(each, name), "__module__", None) for each in owners for name in _HOOKS}
    return [(each, name) for each in owners for name in _HOOKS if not is_library(modules[id(each), name] or "")]


@contextmanager
def noting_reads(module: LightningModule, of_module: set[str], of_progress: set[str]) -> Iterator[None]:
    """Collects the names of the attributes that the script reads."""

    def noting(owner: object, names: set[str], only: frozenset[str] | None) -> Any:
        read = type(owner).__getattribute__

        def get(self: object, name: str) -> Any:
            if name not in names and (only is None or name in only):
                caller = frame_at(1).f_globals.get("__name__", "")
                if not is_library(caller) or (
                    only is None and name != "__dict__" and not caller.startswith("lightning")
                ):
                    names.add(name)
            return read(self, name)

        return replaced(type(owner), "__getattribute__", get)

    with noting(module, of_module, None), noting(module.trainer, of_progress, _PROGRESS):
        yield
