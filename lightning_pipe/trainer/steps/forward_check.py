"""Implements `verify_checkpoint_forward`: saves the module's output for an example, and compares it after loading."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.compat.lightning import LightningModule, move_data_to_device
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.trainer.steps.running import Steps
from lightning_pipe.tree import Arguments

_KIND = ("forward",)
_SAMPLES = 1024  # values kept of each tensor


def require_example(module: LightningModule) -> None:
    if module.example_input_array is None:
        raise PipeConfigError(
            f"verify_checkpoint_forward=True needs a small input for `forward`, but {type(module).__name__} has no "
            "`example_input_array`. Set that attribute."
        )


def record(steps: Steps) -> dict[str, Any]:
    """Run the module on its `example_input_array`, and return input, outputs and tolerance to save in a checkpoint.

    Collective over the pipeline.
    """
    example = move_data_to_device(steps.module.example_input_array, "cpu")
    return {"input": example, "outputs": _outputs(steps, example), "tolerance": _tolerance(steps)}


def compare(steps: Steps, saved: dict[str, Any]) -> None:
    """Raise if the module's outputs differ from those saved in the checkpoint. Collective over the pipeline."""
    found, tolerance = _outputs(steps, saved["input"]), max(saved["tolerance"], _tolerance(steps))
    shapes, before = ([shape for shape, _ in each] for each in (found, saved["outputs"]))
    if shapes != before:
        raise _mismatch(f"tensors of shapes {shapes} instead of {before}")
    for index, ((_, new), (_, old)) in enumerate(zip(found, saved["outputs"])):
        allowed = tolerance * float(old.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(new, old, rtol=0, atol=allowed, equal_nan=True):
            raise _mismatch(
                f"an output {index} that is off by {(new - old).abs().max():.3g} ({allowed:.3g} is allowed)"
            )


def _mismatch(what: str) -> PipeError:
    return PipeError(
        f"For the saved example input, `forward` now gives {what}. The model's code or settings differ from those "
        "that saved the checkpoint. If that is intended, set verify_checkpoint_forward=False."
    )


def _tolerance(steps: Steps) -> float:
    """The relative tolerance for comparing outputs after a load. It is wider for 16 bits, and on GPUs for TF32."""
    if not str(steps.module.trainer.precision).startswith(("32", "64")):
        return 5e-2
    return 1e-4 if steps.pipeline.topology.device.type == "cpu" else 1e-2


def _outputs(steps: Steps, example: Any) -> list[tuple[list[int], Tensor]]:
    module, pipeline = steps.module, steps.pipeline
    precision = module.trainer.precision_plugin

    def step(data: Any) -> list[tuple[list[int], Tensor]]:
        # The conventions of Lightning's model summary.
        if isinstance(data, dict):
            output = module(**data)
        else:
            output = module(*data) if isinstance(data, (list, tuple)) else module(data)
        return [(list(tensor.shape), _sample(tensor)) for tensor in Arguments([output], {}).tensors if tensor.numel()]

    example = precision.convert_input(move_data_to_device(example, pipeline.topology.device))
    steps.updates.gather_weights()

    def forward() -> Any:
        with precision.forward_context():
            return step(example)

    with (
        torch.no_grad(),
        _evaluating(module),
        pipeline.seeded(0),
        pipeline.stepping(_KIND, example, 1, None) as session,
    ):
        outputs = session.call(forward)
        session.end(None)
    if not outputs:
        raise PipeConfigError("verify_checkpoint_forward=True has nothing to compare: `forward` returns no tensor.")
    return [(shape, sample.cpu().clone()) for shape, sample in outputs]


def _sample(tensor: Tensor) -> Tensor:
    # An odd stride visits all columns of a width that is a power of two.
    flat = tensor.flatten()[:: -(-tensor.numel() // _SAMPLES) | 1]
    return (flat.abs() if flat.is_complex() else flat).float()


@contextmanager
def _evaluating(module: LightningModule) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
