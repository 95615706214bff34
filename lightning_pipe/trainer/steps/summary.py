"""Lets ModelSummary send `example_input_array` through a module whose weights are partly elsewhere."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat.internals import without_subclass_overrides
from lightning_pipe.compat.lightning import LightningModule, ModelSummary, Trainer, every
from lightning_pipe.replay.snapshot import Snapshot
from lightning_pipe.tree import Arguments, replace_tensors


class _OnMeta(TorchFunctionMode):
    """Once an operation meets a tensor without data, it works on shapes alone."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if any(tensor.is_meta for tensor in Arguments(args, kwargs).tensors):
            args, kwargs = replace_tensors((args, kwargs), _shape_only)
        return func(*args, **kwargs)


def _shape_only(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and tensor.is_meta:
        return tensor
    with without_subclass_overrides():
        return torch.empty_like(tensor, device="meta").requires_grad_(tensor.requires_grad)


def _summarize(original: Callable[..., Any], trainer: Trainer, module: LightningModule) -> Any:
    example = module.example_input_array
    if example is None:
        return original(trainer, module)
    snapshot = Snapshot(module)
    try:
        with _OnMeta():
            return original(trainer, module)
    except Exception:
        # The forward needs values, not only shapes. The summary then lacks its columns of sizes.
        module.example_input_array = None
        return original(trainer, module)
    finally:
        snapshot.restore()


def adapt_summaries(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, every(ModelSummary)):
            internals.wrap_summary(callback, _summarize)
