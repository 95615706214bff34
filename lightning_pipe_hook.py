"""Makes `Trainer(strategy="pipe")` work in a script that never imports lightning_pipe.

Lightning has no entry point for strategies, so `install` is one of torch's: it runs at the end of every `import torch`.
It therefore lives outside the package, needs only the standard library, and never raises. Lightning may be half
imported at that moment, so it only waits for Lightning's registry. LIGHTNING_PIPE_AUTOLOAD=0 turns it off.
"""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[ModuleType], None]


def install() -> None:
    with suppress(Exception):
        if os.environ.get("LIGHTNING_PIPE_AUTOLOAD", "").strip().lower() in ("0", "false", "no", "off"):
            return
        _after_import("lightning.pytorch.strategies", partial(_register, "lightning_pipe"))
        _after_import("pytorch_lightning.strategies", partial(_register, "lightning_pipe.pytorch_lightning"))
        _after_import("lightning.pytorch.core.saving", read_folders)
        _after_import("pytorch_lightning.core.saving", read_folders)
        # There is no PipeStrategy without the package, so other programs keep their Trainer as it is.
        _after_import("lightning_pipe.compat.lightning_internals", _vet_strategies)


def _register(source: str, strategies: ModuleType) -> None:
    def make_strategy() -> Any:
        return importlib.import_module(source).PipeStrategy()

    if "pipe" not in strategies.StrategyRegistry:
        strategies.StrategyRegistry.register("pipe", make_strategy, description="Pipeline parallelism")


def read_folders(saving: ModuleType) -> None:
    """Lets `load_from_checkpoint` open a sharded checkpoint, where it would fail for a folder."""
    load = saving.pl_load

    def load_any(path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, (str, os.PathLike)) and ("://" in os.fspath(path) or os.path.isdir(path)):
            lazy = importlib.import_module("lightning_pipe.checkpoint.lazy")
            if (checkpoint := lazy.open_whole(path, *args, **kwargs)) is not None:
                return checkpoint
        return load(path, *args, **kwargs)

    if getattr(load, "__module__", None) != __name__:
        saving.pl_load = load_any  # type: ignore[attr-defined]


def _vet_strategies(internals: ModuleType) -> None:
    _after_import("pytorch_lightning.trainer.connectors.accelerator_connector", internals.vet_strategies)


def _after_import(name: str, action: _Action) -> None:
    if name in sys.modules:
        with suppress(Exception):
            action(sys.modules[name])
        return
    _FINDER.actions[name] = action
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Leaves the search to the other finders, and wraps the loader of a module that is waited for."""

    def __init__(self) -> None:
        self.actions: dict[str, _Action] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Taken out meanwhile, because another finder of this kind would ask this one in turn.
        if (action := self.actions.pop(name, None)) is None:
            return None
        try:
            found = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, found), None)
            if spec is not None and hasattr(spec.loader, "exec_module"):
                spec.loader = _Loader(spec.loader, action)  # type: ignore[assignment]
            return spec
        except Exception:
            return None
        finally:
            self.actions[name] = action


class _Loader:
    """Runs an action after a module's own code, and leaves no trace on the module."""

    def __init__(self, loader: Any, action: _Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        with suppress(Exception):
            self._action(module)


_FINDER = _Finder()
