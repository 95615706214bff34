"""Tensor-parallel `forward`s for whole attentions, MLPs and blocks, whose own code then runs on a rank's share."""

import copy
import math
import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.randomness import (
    draw_seed,
    host_state,
    seed_torch,
    set_host_state,
    set_torch_state,
    torch_state,
)
from lightning_pipe.tree import Arguments, swapped
from lightning_pipe.weights.tensor.agreement import end_trial
from lightning_pipe.weights.tensor.axis import Axis
from lightning_pipe.weights.tensor.layers import SEQUENCE, Forward, substituted

_HEAD_COUNT = re.compile(r"((n|num)_?)?((attention|attn|kv|key_value|query|q|local)_)?heads?")
_WIDTH_OF_ALL_HEADS = ("all_head_size", "inner_dim")
_QUERIES_PER_KEY = "num_key_value_groups"


def head_counts(module: nn.Module) -> dict[str, int]:
    """The module's integer attributes that count attention heads, such as `num_heads`, by name."""
    return {key: value for key, value in vars(module).items() if type(value) is int and _HEAD_COUNT.fullmatch(key)}


def activation(*items: Any) -> Tensor | None:
    """The first floating-point tensor with at least two dimensions among the items, taken for the hidden states."""
    return next((each for each in Arguments(items, {}).tensors if each.is_floating_point() and each.ndim > 1), None)


class Checked(Forward):
    """A tensor-parallel `forward` whose first call is compared with a run on whole weights.

    Code that is unfit for running on shares often gives wrong numbers and no error.
    """

    remedy = ""

    def __init__(self, module: nn.Module, axis: Axis, name: str, takes_share: bool, gives_share: bool) -> None:
        super().__init__(module, axis)
        self.name, self.takes_share, self.gives_share = name, takes_share, gives_share
        self.is_checked = False

    def whole(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self.inner(*args, **kwargs)

    def divided(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self.axis.is_undivided:
            return self.whole(args, kwargs)
        if not self.is_checked:
            self._check(args, kwargs)
        return self.divided(args, kwargs)

    def sequence_in(self, *items: Any) -> Tensor:
        tensor = activation(*items)
        if tensor is None or tensor.ndim < 3:
            raise self.unfit("does not take and return a tensor of shape (rows, positions, features) first")
        return tensor

    def unfit(self, problem: str) -> PipeConfigError:
        return PipeConfigError(f"Divided among {self.axis.group.size} ranks, `{self.name}` {problem}. {self.remedy}")

    @torch.compiler.disable
    def _check(self, args: tuple, kwargs: dict[str, Any]) -> None:
        with internals.without_modes(), torch.no_grad():
            given = whole = activation(args, kwargs)
            if self.takes_share:
                given = self.sequence_in(args, kwargs)
                whole = self.axis.join(given, SEQUENCE, False)
            expected = self._expected(*swapped((args, kwargs), {id(given): whole}))
            try:
                found = None if expected is None else self._dry_run(False, args, kwargs)
            except PipeConfigError:
                raise
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                raise self.unfit(f"fails ({error})") from error
            if found is not None and expected is not None:
                found = self.axis.join(found, SEQUENCE, False) if self.gives_share else found
                if any(self.axis.group.all_gather_object(_differs(found, expected, whole))):
                    raise self.unfit("computes something else than on one device")
        self.is_checked = True

    def _expected(self, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        """The module's output on whole weights, to compare the tensor-parallel one with.

        None if that fails on any rank: the fault is then the module's own, and its real call will raise it.
        """
        expected, failure = None, None
        try:
            expected = self._dry_run(True, args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = error
        end_trial("undivided", failure, self.axis.group)
        return None if any(self.axis.group.all_gather_object(failure is not None)) else expected

    def _dry_run(self, is_undivided: bool, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        """Call the module in eval mode for a comparison, on whole weights if `is_undivided` and else on shares.

        Returns the hidden states in its output. The arguments and the random generators are left as they were.
        """
        given = Arguments(args, kwargs)
        device = next(self.module.parameters()).device
        modes, draws = [(part, part.training) for part in self.module.modules()], (torch_state(device), host_state())
        caches = {id(each): copy.deepcopy(each) for each in given.objects if not callable(each)}
        copies = {id(tensor): tensor.clone() for tensor in given.tensors}
        args, kwargs = swapped((args, kwargs), copies)
        args = tuple(caches.get(id(each), each) for each in args)
        kwargs = {key: caches.get(id(each), each) for key, each in kwargs.items()}
        try:
            self.axis.is_undivided = is_undivided
            for part in self.module.modules():
                vars(part)["training"] = False
            return activation(self.whole(args, kwargs) if is_undivided else self.divided(args, kwargs))
        finally:
            self.axis.is_undivided = False
            for part, training in modes:
                vars(part)["training"] = training
            set_torch_state(draws[0], device)
            set_host_state(draws[1])


def _differs(found: Tensor, expected: Tensor, given: Tensor | None) -> bool:
    """Whether the tensor-parallel output `found` differs by more than rounding from `expected`, that on whole weights.

    The tolerance is relative to what the module adds to its input, `given`, if smaller, so a residual hides no error.
    """
    if found.shape != expected.shape:
        return True
    kind = found.device.type
    is_half = torch.is_autocast_enabled(kind) or found.dtype.itemsize < 4
    is_tf32 = kind != "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    rounding = 4 * torch.finfo(found.dtype).eps * expected.float().norm()
    scale = expected.float().norm()
    if given is not None and given.shape == expected.shape:
        scale = scale.minimum((expected.float() - given.float()).norm())
    tolerance = 0.1 if is_half else 0.01 if is_tf32 else 2e-4
    return bool((found.float() - expected.float()).norm() > tolerance * scale + rounding)


class Region(Checked):
    """The tensor-parallel `forward` of an attention or MLP module, which runs on this rank's heads or features."""

    remedy = (
        "Between a colwise and a rowwise layer, code must treat heads or features one by one, and take widths from "
        "the tensors or give -1. For fused projections, plan colwise_gather_output and rowwise_split_input. With "
        "sequence_parallel, the module must also end with its rowwise layer, and leave the residual to its caller."
    )

    def __init__(
        self,
        module: nn.Module,
        axis: Axis,
        name: str,
        parts: list[nn.Module],
        divides_sequence: bool,
        ranks_per_key: int,
    ) -> None:
        """Set up a tensor-parallel attention or MLP, with the per-rank values of attributes such as `num_heads`.

        `parts` are its modules that see only this rank's heads. `ranks_per_key` tensor ranks share one key-value head.
        """
        super().__init__(module, axis, name, divides_sequence, divides_sequence)
        self.local_counts: list[tuple[nn.Module, dict[str, int]]] = []
        for part in parts:
            if counts := head_counts(part):
                counts |= {key: vars(part)[key] for key in _WIDTH_OF_ALL_HEADS if key in vars(part)}
            counts = {key: math.ceil(count / axis.group.size) for key, count in counts.items()}
            if ranks_per_key > 1 and _QUERIES_PER_KEY in vars(part):
                counts[_QUERIES_PER_KEY] = vars(part)[_QUERIES_PER_KEY] // ranks_per_key
            if counts:
                self.local_counts.append((part, counts))

    def divided(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.takes_share:
            share = self.sequence_in(args, kwargs)
            args, kwargs = swapped((args, kwargs), {id(share): self.axis.join(share, SEQUENCE, sum_gradient=True)})
        with ExitStack() as stack:
            for part, counts in self.local_counts:
                stack.enter_context(substituted(vars(part), counts))
            return self.inner(*args, **kwargs)


class SequenceBlock(Checked):
    """The `forward` of a transformer block under sequence parallelism, which runs on this rank's positions.

    The first of consecutive blocks splits the sequence, and the last joins it.
    """

    remedy = (
        "With sequence_parallel, a block takes and returns one sequence, and only submodules with colwise and rowwise "
        "layers may mix its positions. Add those to tensor_parallel_plan, or turn sequence_parallel off."
    )

    def divided(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        axis, given = self.axis, self.sequence_in(args, kwargs)
        inputs = {id(each): axis.fan_out(each) for each in Arguments(args, kwargs).tensors if each is not given}
        inputs[id(given)] = given if self.takes_share else axis.split(given, SEQUENCE)
        args, kwargs = swapped((args, kwargs), inputs)
        seed = _draw_seed() if self.module.training else None
        result = self.inner(*args, **kwargs)
        if seed is not None:
            _seed(seed, given.device)
        share = self.sequence_in(result)
        if any(each.requires_grad and each is not share for each in Arguments((result,), {}).tensors):
            raise self.unfit("returns several tensors that need a gradient")
        if self.gives_share:
            return result
        return swapped(result, {id(share): axis.join(share, SEQUENCE, sum_gradient=False)})


# Dropout on shares of different lengths leaves the ranks' generators apart, and what follows must agree.
_draw_seed = torch.compiler.disable(draw_seed)
_seed = torch.compiler.disable(seed_torch)
