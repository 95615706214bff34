"""Turns dropout off while modules stay in training mode, so that two runs can be compared."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_pipe.patching import replaced

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_RATE = re.compile(r"dropout|layerdrop|drop_?(p|prob|path|rate)$|_p?drop$|stochastic_?depth", re.IGNORECASE)


@contextmanager
def without_dropout() -> Iterator[None]:
    """A context that disables functions such as `F.dropout`, for models that hard-code the rate in the call."""
    attention: Any = F.scaled_dot_product_attention

    def keep(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input

    def attend(*args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("dropout_p", None)
        return attention(*args[:4], 0.0, *args[5:], **kwargs) if len(args) > 4 else attention(*args, **kwargs)

    with ExitStack() as stack:
        for name in _FUNCTIONS:
            stack.enter_context(replaced(F, name, keep))
        stack.enter_context(replaced(F, "scaled_dot_product_attention", attend))
        yield


def zero_dropout_rates(module: nn.Module) -> None:
    """Zero the dropout rates that modules keep as attributes, as LSTMs, attention and stochastic depth do."""
    for part in module.modules():
        for name, value in vars(part).items():
            if isinstance(value, float) and _RATE.search(type(part).__name__ if name == "p" else name):
                vars(part)[name] = 0.0
