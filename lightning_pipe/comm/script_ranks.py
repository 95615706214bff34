"""Makes `torch.distributed` show the user's script a DDP job with one rank for each replica.

The world size is the number of replicas. Each replica's first process has the replica's index as its rank, and the
others get higher numbers, so `rank % world_size` is the replica everywhere and `rank == 0` holds in one process.
torch's own machinery and this package still see the true ranks.
"""

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d  # whoever has wrapped the functions of `dist`

from lightning_pipe.comm.topology import Topology
from lightning_pipe.compat.autograd import is_in_backward
from lightning_pipe.compat.python import frame_at
from lightning_pipe.errors import PipeError
from lightning_pipe.patching import redirected, replaced

# For each collective, the argument that receives its result.
_RESULTS = {
    "all_gather": "tensor_list", "all_gather_into_tensor": "output_tensor", "all_gather_object": "object_list",
    "all_gather_single": "output_tensor", "all_reduce": "tensor", "all_reduce_coalesced": "tensors",
    "all_to_all": "output_tensor_list", "all_to_all_single": "output", "barrier": None, "broadcast": "tensor",
    "broadcast_object_list": "object_list", "gather": "gather_list", "gather_object": "object_gather_list",
    "monitored_barrier": None, "reduce": "tensor", "reduce_scatter": "output", "reduce_scatter_single": "output",
    "reduce_scatter_tensor": "output", "scatter": "tensor", "scatter_object_list": "scatter_object_output_list",
}  # fmt: skip
_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_RANK_ARGUMENTS = ("src", "dst", "peer")
_RANK_VARIABLES, _SIZE_VARIABLES = ("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_NTASKS")
_MACHINERY = ("lightning_pipe.", "torch.distributed.")
_BELOW_WORLD_SIZE = ("torch.utils.data.", "torchmetrics.utilities.distributed.")  # callers that need such a rank


def script_rank(rank: int, replicas: int, tensor_size: int) -> int:
    """The rank number that the user's script is shown on the process with this true global rank."""
    stage, within = divmod(rank, replicas * tensor_size)
    replica, share = divmod(within, tensor_size)
    return (stage * tensor_size + share) * replicas + replica


def world_rank(number: int, replicas: int, tensor_size: int) -> int:
    """The true global rank of the process whose script is shown this rank number: the inverse of `script_rank`."""
    place, replica = divmod(number, replicas)
    stage, share = divmod(place, tensor_size)
    return (stage * replicas + replica) * tensor_size + share


def from_first_rank(value: Any, topology: Topology, what: str) -> Any:
    """Broadcast a value from a replica's first rank to its other ranks. Collective over those."""
    if topology.pipeline.rank == 0 and topology.tensor.size > 1:
        value = topology.tensor.broadcast_object(value, what=what)
    return topology.pipeline.broadcast_object(value, what=what)


def as_replica(topology: Topology) -> AbstractContextManager[None]:
    """A context for user code that one process runs on behalf of its whole replica, such as a data loader.

    `dist.get_rank()` gives the replica's index, and collectives run with the same stage of the other replicas.
    """
    ranks = script_ranks(topology)
    return ranks.showing(ranks.replica, is_delegate=True)


def as_process(topology: Topology) -> AbstractContextManager[None]:
    """A context for user code that all processes run, such as a hook: `dist.get_rank()` differs on each of them.

    It undoes an enclosing `as_replica`.
    """
    ranks = script_ranks(topology)
    return ranks.showing(ranks.number, is_delegate=False)


def as_step(topology: Topology) -> AbstractContextManager[None]:
    """A context for the user's step that changes how its `dist.all_reduce` and the like run across replicas.

    Every process makes the call itself, with its counterparts in the other replicas. Outside this context only a
    replica's first process does, and broadcasts the result to the rest of its replica.
    """
    return replaced(script_ranks(topology), "is_in_step", True)


def script_ranks(topology: Topology) -> "ScriptRanks":
    if "script_ranks" not in vars(topology):
        vars(topology)["script_ranks"] = ScriptRanks(topology)
    return vars(topology)["script_ranks"]


class _View(NamedTuple):
    """The rank that `dist.get_rank()` shows user code on one thread, and whether it acts for its whole replica."""

    rank: int
    is_delegate: bool = False
    thread: int | None = None


class ScriptRanks:
    """Patches `torch.distributed` and variables such as `RANK`, so that user code sees one DDP rank per replica."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.size, self.replica = topology.replicas.size, topology.replicas.rank
        self.number = script_rank(topology.world.rank, self.size, topology.tensor.size)
        self._view = self._own_view = _View(self.number)
        self.is_in_step = False
        self.size_requests = 0
        self.has_hook_asked = False  # for the world size, in this run
        # Makes a collective call with its arguments. A step that is being captured has its own way.
        self.call: Callable[[Callable[..., Any], tuple], Any] = lambda function, args: function(*args)
        self._is_installed = False
        self._groups: list[dist.ProcessGroup] = []  # that the script has made of replicas

    @property
    def _visible(self) -> _View:
        """What `dist.get_rank()` shows user code on the calling thread, and whether that acts for its whole replica.

        An override, as around a loader, holds only for the thread that set it and in backward passes.
        """
        view = self._view
        return view if view.thread == threading.get_ident() or is_in_backward() else self._own_view

    @property
    def rank(self) -> int:
        return self._visible.rank

    @property
    def is_delegate(self) -> bool:
        """Whether this process runs the current code alone, on behalf of its whole replica, as it does for a loader."""
        return self._visible.is_delegate

    @property
    def is_first(self) -> bool:
        """Whether this process is its replica's first: pipeline rank 0 and tensor rank 0."""
        return self.number < self.size

    @contextmanager
    def noting_requests(self) -> Iterator[None]:
        """A context around a user's hook that sets `has_hook_asked` if the hook asks for the world size.

        Such a script probably shards its data by replica, which a later check of the loaders takes into account.
        """
        before = self.size_requests
        yield
        self.has_hook_asked |= self.size_requests > before

    def showing(self, rank: int, is_delegate: bool) -> AbstractContextManager[None]:
        is_shown = self._is_installed and (rank, is_delegate) == (self.rank, self.is_delegate)
        return nullcontext() if is_shown or self.size == self._topology.world.size else self._show(rank, is_delegate)

    @contextmanager
    def _show(self, rank: int, is_delegate: bool) -> Iterator[None]:
        with ExitStack() as stack:
            variables = dict.fromkeys(_RANK_VARIABLES, rank) if rank != self.rank or not self._is_installed else {}
            if not self._is_installed:
                variables |= dict.fromkeys(_SIZE_VARIABLES, self.size)
                stack.enter_context(replaced(self, "_is_installed", True))
                for function, replacement in self._replacements():
                    stack.enter_context(redirected(function, partial(self._route, replacement, function)))
            for name, value in variables.items():
                if name in os.environ:
                    stack.callback(_restore_variable, name, os.environ[name])
                    os.environ[name] = str(value)
            stack.enter_context(replaced(self, "_view", _View(rank, is_delegate, threading.get_ident())))
            yield

    def _replacements(self) -> Iterator[tuple[Callable[..., Any], Callable[..., Any]]]:
        yield c10d.get_rank, self._get_rank
        yield c10d.get_world_size, self._get_world_size
        yield c10d.get_process_group_ranks, self._get_ranks
        yield c10d.new_group, self._new_group
        yield c10d.P2POp.__init__, self._point_to_point
        yield from ((getattr(c10d, name), self._point_to_point) for name in _POINT_TO_POINT)
        yield from ((getattr(c10d, name), self._collective) for name in _RESULTS if hasattr(c10d, name))

    def _route(
        self, replacement: Callable[..., Any], function: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        caller = frame_at(2)
        while hasattr(function, "__wrapped__") and caller.f_code is function.__code__ and caller.f_back is not None:
            function, caller = function.__wrapped__, caller.f_back  # one of torch's decorators
        module = f"{caller.f_globals.get('__name__')}."
        if module.startswith(_MACHINERY) and not module.startswith("torch.distributed.nn."):
            return original(*args, **kwargs)
        if replacement in (self._collective, self._point_to_point, self._new_group):
            self._topology.faults.before_use()
        given = original, dict(inspect.signature(original).bind(*args, **kwargs).arguments), module
        return self.call(replacement, given) if replacement == self._collective else replacement(*given)

    def _get_rank(self, original: Callable[..., int], arguments: dict[str, Any], caller: str) -> int:
        if not _is_world(arguments.get("group")):
            return original(**arguments)
        return self.replica if caller.startswith(_BELOW_WORLD_SIZE) else self.rank

    def _get_world_size(self, original: Callable[..., int], arguments: dict[str, Any], caller: str) -> int:
        self.size_requests += 1
        return self.size if _is_world(arguments.get("group")) else original(**arguments)

    def _get_ranks(self, original: Callable[..., list[int]], arguments: dict[str, Any], caller: str) -> list[int]:
        if _is_world(group := arguments.get("group")):
            return list(range(self.size))
        ranks, replicas = original(**arguments), self._topology.replicas
        return [replicas.ranks.index(rank) for rank in ranks] if group in self._groups else ranks

    def _new_group(self, original: Callable[..., Any], arguments: dict[str, Any], caller: str) -> Any:
        """Replaces `dist.new_group` for user code, whose `ranks` are indices of replicas. Returns this process's group.

        Each position in a replica gets a group, of the processes at that position in those replicas. If a number is too
        high for a replica's index, there is one group, of the processes whose `dist.get_rank()` shows those numbers.
        """
        topology, given = self._topology, arguments.get("ranks")
        if caller.endswith("fabric.utilities.distributed."):  # all processes wait in it for `prepare_data`
            return original(**arguments)
        members, own = range(self.size) if given is None else list(given), dist.GroupMember.NON_GROUP_MEMBER
        are_replicas = max(members, default=0) < self.size
        for first in range(0, topology.world.size, self.size) if are_replicas else [0]:
            ranks = [world_rank(first + member, self.size, topology.tensor.size) for member in members]
            group = original(**arguments | {"ranks": ranks})
            own = group if topology.world.rank in ranks else own
        if are_replicas and isinstance(own, dist.ProcessGroup):
            self._groups.append(own)
        return own

    def _among_replicas(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """Translate the `group`, `src` and `dst` of a user's collective, which count replicas, to the true ones.

        None if its group is not one of replicas.
        """
        group, replicas = arguments.get("group"), self._topology.replicas
        if not _is_world(group) and group not in self._groups:
            return None
        given = {name: rank for name in _RANK_ARGUMENTS if (rank := arguments.get(name)) is not None}
        ranks = {name: replicas.ranks[self.checked(rank)] for name, rank in given.items()}
        return arguments | ranks | {"group": replicas.process_group if _is_world(group) else group}

    def checked(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise PipeError(
                f"A collective call names rank {rank}, but the world size is {self.size}: it counts the replicas. To "
                "reach every process, use `trainer.strategy.topology.world`."
            )
        return rank

    def _point_to_point(self, original: Callable[..., Any], arguments: dict[str, Any], caller: str) -> Any:
        return original(**self._among_replicas(arguments) or arguments)

    def _collective(self, original: Callable[..., Any], arguments: dict[str, Any], caller: str) -> Any:
        """Run a `torch.distributed` collective that the script calls, among the replicas as if each were one DDP rank.

        As a rule each replica's first process calls `original`, and broadcasts the result to the replica's others.
        """
        topology, name, covers_all = self._topology, original.__name__, _is_world(arguments.get("group"))
        result, what = _RESULTS[name], f"`torch.distributed.{name}`"
        if result is None and covers_all and not self.is_delegate:
            return original(**arguments)
        if name in ("gather", "gather_object") and arguments.get("dst") is arguments.get("group_dst") is None:
            arguments = arguments | {"dst": 0} if covers_all or arguments.get("group") in self._groups else arguments
        if (translated := self._among_replicas(arguments)) is None:
            return original(**arguments)
        # A weight or a deferred tensor has its data on one stage, which makes the call for its replica.
        if self.is_delegate or not _has_plain_tensors(arguments):
            return original(**translated)
        # The ranks of a replica have the same data there, and passing the result on would wait for the device.
        if self.is_in_step and name.startswith(("all_", "reduce_scatter")):
            return original(**translated)
        if self.is_first:
            if covers_all:
                topology.replicas.barrier(what=what)  # a wait that the search for deadlocks can see
            original(**translated | ({"async_op": False} if "async_op" in arguments else {}))
        target = arguments.get(result or "")
        value = from_first_rank(target if self.is_first else None, topology, what)
        if not self.is_first and target is not None and value is not None:
            _overwrite(target, value, are_objects="object" in name)
        return _Completed(target) if arguments.get("async_op") else None


class _Completed:
    """What a user's collective with `async_op=True` returns when it was in fact run at once: a finished work handle."""

    def __init__(self, result: Any) -> None:
        self._result = result if isinstance(result, list) else [result]

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future()
        future.set_result(self._result)
        return future


def _is_world(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


def _has_plain_tensors(arguments: dict[str, Any]) -> bool:
    values = (each for value in arguments.values() for each in (value if isinstance(value, list) else [value]))
    return all(type(each) in (Tensor, torch.nn.Parameter) for each in values if isinstance(each, Tensor))


def _overwrite(target: Any, value: Any, are_objects: bool) -> None:
    if are_objects:
        target[:] = value
        return
    for own, given in [(target, value)] if isinstance(target, Tensor) else zip(target, value):
        if own.shape == given.shape:
            own.detach().copy_(given.detach())
        else:
            own.data = given.detach().to(own.device)


def _restore_variable(name: str, value: str) -> None:
    if name in os.environ:  # Lightning removes its own at the end of a run
        os.environ[name] = value
