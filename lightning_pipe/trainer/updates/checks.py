"""Refuses optimizers and options such as `sharding` that cannot work, before training and on every rank."""

from dataclasses import replace

import torch
from torch.optim import Optimizer

from lightning_pipe.checkpoint.names import is_torch_layout
from lightning_pipe.compat.lightning import LightningModule, rank_zero_warn
from lightning_pipe.compat.pytorch import HAS_GRAD_DTYPE
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.optim.dry_run import Reach, outside_reference, reach_of
from lightning_pipe.optim.gradients import WIRE_DTYPES
from lightning_pipe.options import UpdateOptions, one_of

GRADIENT_DTYPES = ("float32", "float64")


def checked(options: UpdateOptions, replicas: int) -> UpdateOptions:
    """The options for gradients and the optimizer, validated and normalized. With one replica, `sharding` is "none"."""
    dtype, hook = options.gradient_dtype, options.comm_hook
    if dtype is not None:
        dtype = one_of("gradient_dtype", dtype, GRADIENT_DTYPES)
        if not HAS_GRAD_DTYPE:
            raise PipeConfigError(
                f"gradient_dtype={dtype!r} needs torch 2.10 or later, but this is {torch.__version__}. Leave it out, "
                "or use precision='bf16-mixed', whose gradients are float32."
            )
    if hook is not None and not callable(hook):
        hook = one_of("comm_hook", hook, list(WIRE_DTYPES))
    if options.comm_state is not None and not callable(hook):
        raise PipeConfigError("comm_state is the first argument of a comm_hook function. Give one, or leave it out.")
    return replace(options, sharding=options.sharding if replicas > 1 else "none", gradient_dtype=dtype, comm_hook=hook)


def warn_of_idle_options(options: UpdateOptions, module: LightningModule) -> None:
    precision = module.trainer.precision_plugin
    is_tuned = (options.loss_scale_window, options.loss_scale_hysteresis, options.min_loss_scale) != (None, 1, None)
    if is_tuned and getattr(precision, "scaler", None) is None:
        rank_zero_warn(f"The loss scale options have no effect: precision={precision.precision!r} scales no loss.")
    sizes = [weight.itemsize for weight in module.parameters() if weight.is_floating_point()]
    if options.master_weights and min(sizes, default=4) >= 4:
        rank_zero_warn("master_weights=True has no effect: no weight has 16 bits. It is for precision='bf16-true'.")


def check_one_bit(options: UpdateOptions) -> None:
    if options.sharding != "none":
        raise PipeConfigError(
            f"Got sharding={options.sharding!r}, but with OneBitAdam each replica needs the whole momentum, for its "
            "own gradient. Set sharding='none', or use AdamW."
        )


def reason_for_local_params(options: UpdateOptions, tensor_size: int) -> str | None:
    """The option that makes the optimizer step on shards or copies of the weights, or None if it uses the weights.

    It is text for an error message, such as "master_weights=True".
    """
    if tensor_size > 1:
        return f"tensor_parallel_size={tensor_size}"
    names = ("sharding", "master_weights", "offload_optimizer", "gradient_dtype")
    given = (name for name in names if getattr(options, name) not in (None, False, "none"))
    return next((f"{name}={getattr(options, name)!r}" for name in given), None)


def is_elementwise(
    optimizer: Optimizer, module: LightningModule, options: UpdateOptions, pipeline_size: int, tensor_size: int,
    device: torch.device,
) -> bool:  # fmt: skip
    """Whether the optimizer updates each element alone, and so can step on shards. Raises if it cannot work here."""
    name = f"{type(optimizer).__name__}, the optimizer of {type(module).__name__},"
    if reason := reason_for_local_params(options, tensor_size):
        _check_local_params(optimizer, name, reason, options)
    if pipeline_size == tensor_size == 1 and options.sharding == "none":
        return False
    declared = getattr(optimizer, "elementwise", None)
    reach = reach_of(optimizer, device) if declared is None else Reach.ELEMENT if declared else Reach.WEIGHT
    if reach is Reach.MODEL:
        raise PipeConfigError(
            f"{name} updates each weight by a statistic of all the others, but each rank has only some of them. Turn "
            "that feature off, or use an optimizer that treats each weight alone, such as AdamW or Muon."
        )
    if reach is Reach.UNKNOWN:
        raise PipeConfigError(
            f"{name} could not be tried on a few small weights. Each rank steps only its own weights, which would be "
            "wrong if it uses a statistic of all of them, such as their joint norm. If it treats each weight alone, "
            "set `optimizer.elementwise = False`, or True if it treats each element alone."
        )
    if options.sharding == "parameters" and reach is not Reach.ELEMENT:
        raise PipeConfigError(
            f"{name} cannot be sharded with sharding='parameters': it needs whole weights, and a replica keeps only a "
            "piece of each. Use sharding='optimizer', which gives each replica whole weights to update."
        )
    return reach is Reach.ELEMENT


def _check_local_params(optimizer: Optimizer, name: str, reason: str, options: UpdateOptions) -> None:
    if attribute := outside_reference(optimizer):
        raise PipeConfigError(
            f"{name} cannot be sharded or given copies of the weights, as {reason} needs: it also reaches them through "
            f"its attribute `{attribute}`. Use an optimizer that wraps no other, or train without {reason}."
        )
    if callable(getattr(optimizer, "eval", None)):
        raise PipeConfigError(
            f"{name} cannot be used with {reason}: its `eval` method changes the weights outside a step, where its "
            f"state does not fit them. Use an optimizer without that method, or train without {reason}."
        )
    if not is_torch_layout(optimizer.state_dict()):
        raise PipeConfigError(
            f"{name} cannot be used with {reason}: its state_dict has no `state` and `param_groups`, so its state "
            f"could not be saved by weight. Use another optimizer, or train without {reason}."
        )
    if options.offload_optimizer and any(group.get("capturable") for group in optimizer.param_groups):
        raise PipeConfigError(f"{name} has capturable=True, which needs a GPU. Turn that or offload_optimizer off.")


def gradient_dtype_of(options: UpdateOptions) -> torch.dtype | None:
    return None if options.gradient_dtype is None else getattr(torch, options.gradient_dtype)
