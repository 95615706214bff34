"""Checks that refuse unsupported accelerators, optimizers and launch modes before training, on every rank."""

import sys
from collections.abc import Callable
from typing import Any

from torch.optim import LBFGS, Optimizer

from lightning_pipe.compat.compiler import check_compiler_config
from lightning_pipe.compat.internals import compiled_call
from lightning_pipe.compat.lightning import (
    Accelerator,
    CPUAccelerator,
    CUDAAccelerator,
    LightningModule,
    every,
)
from lightning_pipe.errors import PipeConfigError


def check_accelerator(accelerator: Accelerator | None) -> None:
    if not isinstance(accelerator, every(CPUAccelerator, CUDAAccelerator)):
        raise PipeConfigError(
            f"The pipeline cannot run on {type(accelerator).__name__}. Set accelerator='cuda' or 'cpu'."
        )


def check_can_start_ranks(processes: int) -> None:
    """Raise in a notebook or at a prompt, since Lightning starts the other ranks by running the script's file again."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None or script == "<stdin>" or hasattr(sys, "ps1"):
        raise PipeConfigError(
            f"The pipeline needs {processes} processes, which cannot be started from a notebook, a prompt or "
            "`python -c`. Put the code in a file, and run it with python, torchrun or srun."
        )


def check_optimizers(optimizers: list[Optimizer], module: LightningModule) -> None:
    known = set(map(id, module.parameters()))
    for optimizer in optimizers:
        if isinstance(optimizer, LBFGS):
            raise PipeConfigError(
                "LBFGS searches over all weights at once, and would call the step a different number of times on "
                "each stage. Use an optimizer that steps once per batch, such as SGD or AdamW."
            )
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in known:
                    raise PipeConfigError(
                        f"The optimizer has a tensor of shape {tuple(parameter.shape)} that is no parameter of "
                        f"{type(module).__name__}, so no stage would own it. Register it as an nn.Parameter."
                    )


def refuse_cuda_graphs(module: LightningModule) -> None:
    """Raise if any submodule is compiled with CUDA graphs, as far as that shows before a step has run."""
    for name, part in module.named_modules():
        for compiled in (part, getattr(part, "forward", None), compiled_call(part)):
            read_config: Callable[[], dict[str, Any] | None] = getattr(compiled, "get_compiler_config", dict)
            check_compiler_config(read_config(), name or type(module).__name__)


def refuse_sync_batchnorm() -> None:
    raise PipeConfigError(
        "sync_batchnorm=True is not supported: its statistics would be gathered over ranks that run other stages. "
        "Turn it off, or use GroupNorm or LayerNorm."
    )
