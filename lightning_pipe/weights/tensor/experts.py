"""A mixture of experts on the tensor axis: each rank has some experts, and all have the router and the tokens."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.tree import Arguments, swapped
from lightning_pipe.weights.tensor.axis import Axis
from lightning_pipe.weights.tensor.blocks import Checked, activation
from lightning_pipe.weights.tensor.layers import SEQUENCE, local_weights, substituted
from lightning_pipe.weights.tensor.styles import expert_count

_EXPERT_COUNT = re.compile(r"(n|num)_?(local_|routed_)?experts")


class Experts(Checked):
    """The expert-parallel `forward` of a module with stacked expert weights: each rank runs its own experts."""

    remedy = (
        "It must take tokens, the indices of their experts and the weights of those, and return the weighted sum; or "
        "take and return equally many rows for each expert, in the order of the experts. All that differs between "
        "experts must be in its parameters. Otherwise leave it out of tensor_parallel_plan."
    )

    def __init__(self, module: nn.Module, axis: Axis, name: str) -> None:
        super().__init__(module, axis, name, takes_share=False, gives_share=False)
        total = expert_count(module)
        self.count = total // axis.group.size
        counts = (key for key, value in vars(module).items() if _EXPERT_COUNT.fullmatch(key) and value == total)
        self.local_counts = dict.fromkeys(counts, self.count)

    def whole(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        with local_weights(self.module.modules(), self.axis):
            return self.inner(*args, **kwargs)

    def divided(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors = Arguments(args, kwargs).tensors
        values, indices = ([each for each in tensors if each.is_floating_point() == kind] for kind in (True, False))
        if len(values) == 2 and len(indices) == 1 and values[1].shape == indices[0].shape:
            return self._routed(values[0], indices[0], values[1], (args, kwargs))
        if len(values) != 1 or indices:
            raise self.unfit("is called with other tensors than experts take")
        share = self._own_experts(swapped((args, kwargs), {id(values[0]): self.axis.split(values[0], 0)}))
        return self.axis.join(share, 0, sum_gradient=False, is_even=True)

    def _routed(self, tokens: Tensor, indices: Tensor, weights: Tensor, call: Any) -> Tensor:
        """Run this rank's experts on the tokens that are routed to them, and sum the results over the tensor ranks."""
        axis, routes_per_token = self.axis, indices.shape[-1]
        experts = indices.flatten() - axis.group.rank * self.count
        is_own = (experts >= 0) & (experts < self.count)
        routes = is_own.nonzero()[:, 0]
        if not len(routes):  # one of weight zero keeps this rank in the collectives of the backward pass
            routes = routes.new_zeros(1)
        rows = {
            id(tokens): axis.fan_out(tokens).flatten(0, -2)[routes // routes_per_token],
            id(indices): experts[routes, None].clamp(0, self.count - 1),
            id(weights): torch.where(is_own, axis.fan_out(weights).flatten(), 0)[routes, None],
        }
        results = self._own_experts(swapped(call, rows))
        # `index_add` would add in no fixed order on a GPU.
        terms = results.new_zeros(len(experts), results.shape[-1]).index_copy_(0, routes, results)
        return axis.sum(terms.view(*tokens.shape[:-1], routes_per_token, -1).sum(-2, dtype=results.dtype))

    def _own_experts(self, call: tuple[tuple, dict[str, Any]]) -> Tensor:
        with substituted(vars(self.module), self.local_counts):
            result = self.whole(*call)
        if not isinstance(result, Tensor):
            raise self.unfit("returns something else than one tensor")
        return result


class Mixture(Checked):
    """The `forward` of a mixture-of-experts layer under sequence parallelism, which runs on the joined sequence.

    So the router sees every token, as its balancing loss needs, and has the same gradient on all ranks.
    """

    remedy = "With sequence_parallel, a mixture of experts takes and returns one sequence. Turn sequence_parallel off."

    def __init__(self, module: nn.Module, axis: Axis, name: str) -> None:
        super().__init__(module, axis, name, takes_share=True, gives_share=True)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the layer without comparing it with a run on whole weights, since the block around it is compared."""
        return self.whole(args, kwargs) if self.axis.is_undivided else self.divided(args, kwargs)

    def divided(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        share = self.sequence_in(args, kwargs)
        if any(each.requires_grad and each is not share for each in Arguments(args, kwargs).tensors):
            raise self.unfit("takes several tensors that need a gradient")
        sequence = self.axis.join(share, SEQUENCE, sum_gradient=False)
        result = self.whole(*swapped((args, kwargs), {id(share): sequence}))
        output = activation(result)
        if output is None or output.shape[:-1].numel() != sequence.shape[:-1].numel():
            raise self.unfit("does not return a row for each token first")
        own = self.axis.split(output.reshape(*sequence.shape[:-1], -1), SEQUENCE)
        return swapped(result, {id(output): own if output.ndim > 2 else own.flatten(0, -2)})
