"""The private names of `torch.distributed`: of process groups, and of DTensors."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor


def nccl_options(most_sms: int, timeout: timedelta) -> Any:
    """The options for an NCCL process group whose kernels use at most `most_sms` of the GPU's multiprocessors."""
    options = torch.distributed.distributed_c10d.ProcessGroupNCCL.Options()
    options._timeout = timeout  # or `new_group` warns that it is not its own
    if hasattr(options, "config"):  # torch has it only if its NCCL does
        options.config.max_ctas = most_sms
    return options


def collectives_begun() -> int:
    """How many collectives this rank has started on the default process group, or -1 if there is no such group."""
    group: Any = torch.distributed.group.WORLD
    return -1 if group is None else group._get_sequence_number_for_group()


def collectives_by_group() -> dict[str, int]:
    """How many collectives this rank has started on each of its process groups, by the group's name."""
    counts: dict[str, int] = {}
    groups: dict[Any, str] = dict(torch.distributed.distributed_c10d._world.pg_names)
    for group, name in groups.items():
        with suppress(RuntimeError):  # not every backend counts
            counts[name] = group._get_sequence_number_for_group()
    return counts


def local_tensor(tensor: Any) -> Tensor:
    """The tensor object that holds a DTensor's local shard. `to_local` may return only a view of it."""
    return tensor._local_tensor


def set_local_tensor(tensor: Any, local: Tensor) -> None:
    """Replace the tensor inside a DTensor, which assigning to `data` does not reach."""
    tensor._local_tensor = local
