"""1-bit Adam: after a warm-up as Adam, replicas exchange only the signs of their momenta."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from lightning_pipe import limits
from lightning_pipe.comm import Group
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.options import count
from lightning_pipe.weights.shards import buckets_of

# What compression has lost so far, which each replica has its own of. Each is one row, and a checkpoint has all rows.
ERRORS = WORKER_ERROR, SERVER_ERROR = "worker_error", "server_error"
_SCALE_BYTES = 4


class OneBitAdam(Optimizer):
    """1-bit Adam: AdamW for a weight's first `freeze_step` updates, after which its second moment is frozen.

    From then on the replicas do not average its gradient. Each updates the momentum with its local gradient, and they
    average the momenta at one bit for each element, carrying the compression error into the next step.
    """

    elementwise = False  # a weight's signs share one scale
    replicas: Group | None = None  # set by the strategy, if there are several

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        freeze_step: int = 1000,
    ) -> None:
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            if not 0 <= value < math.inf:
                raise PipeConfigError(f"Got {name}={value!r}. Give a finite number that is not negative.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise PipeConfigError(f"Got betas={betas!r}. Give two numbers from 0 to below 1, such as (0.9, 0.999).")
        freeze_step = count("freeze_step", freeze_step, limits.STEP_INTERVAL)
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"freeze_step": freeze_step})

    def frozen(self) -> list[Tensor]:
        """The weights that have had `freeze_step` updates, and so exchange 1-bit momenta instead of gradients."""
        pairs = ((weight, group) for group in self.param_groups for weight in group["params"])
        return [each for each, group in pairs if self.state.get(each, {}).get("step", 0) >= group["freeze_step"]]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        pairs = [(each, group) for group in self.param_groups for each in group["params"] if each.grad is not None]
        for weight, group in pairs:
            self._update_moments(weight, group)
        frozen = [self.state[weight] for weight, group in pairs if self.state[weight]["step"] > group["freeze_step"]]
        if self.replicas is not None:
            for bucket in buckets_of(frozen, lambda state: (torch.uint8, state["exp_avg"].numel() // 8)):
                _average(bucket, self.replicas)
        for state in frozen:  # an element without a variance would be divided by `eps` alone
            state["exp_avg"].masked_fill_(state["exp_avg_sq"] == 0, 0)
        for weight, group in pairs:
            state, (first, second) = self.state[weight], group["betas"]
            correction = math.sqrt(1 - second ** min(state["step"], group["freeze_step"]))
            divisor = (state["exp_avg_sq"].sqrt() / correction).add_(group["eps"])
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.addcdiv_(state["exp_avg"], divisor, value=-group["lr"] / (1 - first ** state["step"]))
        return loss

    def _update_moments(self, weight: Tensor, group: dict[str, Any]) -> None:
        assert weight.grad is not None
        if weight.is_complex():
            raise PipeConfigError("OneBitAdam takes the signs of real numbers, but a weight is complex. Use AdamW.")
        gradient, state, (first, second) = weight.grad.to_dense(), self.state[weight], group["betas"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        state["exp_avg"].lerp_(gradient, 1 - first)
        if state["step"] <= group["freeze_step"]:
            state["exp_avg_sq"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
        for name in ERRORS if self.replicas is None else ():
            state.pop(name, None)


def _average(states: Sequence[dict[str, Any]], replicas: Group) -> None:
    """Average 1-bit Adam's momenta over the replicas, with all messages compressed to one bit for each element.

    Each replica averages one slice of every momentum, and sends the result to all.
    """
    size, momenta = replicas.size, [state["exp_avg"] for state in states]
    chunks = [-(-each.numel() // (8 * size)) * 8 for each in momenta]
    widths = [chunk // 8 + _SCALE_BYTES for chunk in chunks]
    for state, momentum, chunk in zip(states, momenta, chunks):
        if WORKER_ERROR not in state:
            state[WORKER_ERROR] = momentum.new_zeros(1, momentum.numel())
            state[SERVER_ERROR] = momentum.new_zeros(1, chunk)
    sent = [
        _compressed(momentum.flatten(), state[WORKER_ERROR][0], size, chunk)
        for state, momentum, chunk in zip(states, momenta, chunks)
    ]
    received, means = replicas.all_to_all(torch.cat(sent, 1)).split(widths, 1), []
    for state, momentum, chunk, rows in zip(states, momenta, chunks, received):
        length = min(max(momentum.numel() - replicas.rank * chunk, 0), chunk)
        means.append(_compressed(_expanded(rows).mean(0)[:length], state[SERVER_ERROR][0, :length], 1, chunk))
    gathered = torch.cat(replicas.all_gather(torch.cat(means, 1))).split(widths, 1)
    for momentum, rows in zip(momenta, gathered):
        momentum.copy_(_expanded(rows).flatten()[: momentum.numel()].view(momentum.shape))


def _bits(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def _compressed(values: Tensor, error: Tensor, rows: int, chunk: int) -> Tensor:
    """Compress values to their signs and one scale that keeps their norm, as `rows` rows of bytes of `chunk` signs.

    `error` is the error feedback: it is added first, and then overwritten with what this compression loses.
    """
    owed = values.float() + error
    scale, is_positive = (owed.norm() / math.sqrt(max(len(owed), 1))).float(), owed >= 0
    error.copy_(owed - torch.where(is_positive, scale, -scale))
    signs = F.pad(is_positive, (0, rows * chunk - len(owed))).view(rows, chunk // 8, 8)
    packed = (signs * _bits(values.device)).sum(2, dtype=torch.uint8)
    return torch.cat([packed, scale.view(1).view(torch.uint8).expand(rows, -1)], 1)


def _expanded(rows: Tensor) -> Tensor:
    scales = rows[:, -_SCALE_BYTES:].flatten().clone().view(torch.float32)[:, None]
    signs = rows[:, :-_SCALE_BYTES, None] & _bits(rows.device)
    return torch.where(signs.flatten(1) != 0, scales, -scales)
