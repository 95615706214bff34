"""Checks at set-up that torch and Lightning have the private names that the package needs, and names any they lack.

Each table gives, for a module or an object, the attributes that it must have. A test keeps the tables complete.
"""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torchmetrics

from lightning_pipe.errors import PipeError

TORCH = {
    "torch": """
        _has_compatible_shallow_copy_type _ops.OpOverload library._scoped_library ops.aten._to_copy.default._schema
        TypedStorage._pickle_storage_type _ops.OpOverloadPacket ops.aten._pack_padded_sequence._qualified_op_name
        _ops.HigherOrderOperator
    """,
    "torch._C": """
        DisableTorchFunction DisableTorchFunctionSubclass DispatchKey.FuncTorchDynamicLayerFrontMode
        _DisableTorchDispatch _are_functorch_transforms_active _current_graph_task_id _disabled_torch_function_impl
        _dispatch_key_for_device _len_torch_dispatch_stack
        _dispatch_tls_set_dispatch_key_included _is_alias_of _len_torch_function_stack
        _pop_torch_function_stack _push_on_torch_function_stack _swap_tensor_impl
        _EnableTorchFunction _ForceDispatchKeyGuard _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set
        _meta_in_tls_dispatch_include _set_meta_in_tls_dispatch_include _set_throw_on_mutable_data_ptr
        _storage_Use_Count StorageBase._cdata
    """,
    "torch._C._autograd": """
        SavedTensor _get_sequence_nr _pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks
        _enable_record_function _get_current_graph_task_keep_graph _top_saved_tensors_default_hooks
    """,
    "torch._C._functions": """
        MmBackward0._input_metadata MmBackward0._sequence_nr MmBackward0._raw_saved_self MmBackward0._saved_self
    """,
    "torch._dynamo.eval_frame": "_callback_from_stance",
    "torch.amp": "GradScaler._unscale_grads_",
    "torch.autograd": "function._SingleLevelFunction graph._engine_run_backward",
    "torch.distributed": "ProcessGroup._get_sequence_number_for_group distributed_c10d._world.pg_names",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor",
    "torch.distributed.tensor": "DTensor._local_tensor",
    "torch.distributed.tensor._random": "OffsetBasedRNGTracker _rng_tracker",
    "torch.jit": "_recursive.create_script_module _trace.trace_module",
    "torch.nn.modules._functions": "BackwardHookFunction",
    "torch.nn.modules.module": """
        _global_backward_hooks _global_backward_pre_hooks _global_forward_hooks _global_forward_pre_hooks
    """,
    "torch.utils._foreach_utils": "_foreach_supported_types",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes _pop_mode _push_mode",
    "torch.utils._pytree": "tree_flatten tree_leaves tree_map_only",
    "torch.utils.checkpoint": "_Holder",
}
# Where `autograd.Function.apply` is written in C++.
NATIVE_APPLY = {"torch.autograd.function": "_bind_default_args _call_custom_function_call"}
TENSOR = """
    _backward_hooks _base _make_subclass _make_wrapper_subclass _post_accumulate_grad_hooks _typed_storage
    _use_count _version
"""
MODULE = """
    _backward_hooks _backward_pre_hooks _buffers _call_impl _compiled_call_impl _forward_hooks _forward_pre_hooks
    _get_backward_hooks _modules _non_persistent_buffers_set _parameters
"""
METRIC = "_computed _defaults _forward_cache _to_sync"
LIGHTNING = {
    "callbacks": """
        ModelCheckpoint._link_checkpoint ModelCheckpoint._remove_checkpoint ModelCheckpoint._save_checkpoint
    """,
    "trainer.call": """
        _call_callback_hooks _call_callbacks_load_state_dict _call_callbacks_on_load_checkpoint
        _call_callbacks_on_save_checkpoint _call_callbacks_state_dict _call_lightning_datamodule_hook
        _call_lightning_module_hook
    """,
    "strategies": "Strategy._configure_launcher launchers._SubprocessScriptLauncher",
    "trainer.connectors.logger_connector.result": "_distributed_is_initialized",
}
FABRIC = {"utilities.distributed": "_init_dist_connection _sync_ddp"}
TRAINER = """
    _accelerator_connector.use_distributed_sampler _active_loop _checkpoint_connector.hpc_save_path
    _checkpoint_connector.__class__._hpc_resume_path
    _signal_connector.received_sigterm _signal_connector.register_signal_handlers _val_check_time_interval
    _logger_connector._current_fx fit_loop.epoch_loop._results fit_loop._skip_backward
    fit_loop._combined_loader fit_loop._data_source.dataloader fit_loop._restarting
    fit_loop._resuming_from_checkpoint
    fit_loop.epoch_loop._broadcast_sigterm_tensor fit_loop.epoch_loop._is_training_done
    fit_loop.epoch_loop._should_accumulate fit_loop.epoch_loop._should_check_val_fx
    strategy._launcher strategy._layer_sync validate_loop._combined_loader
"""
LIGHTNING_MODULE = "_current_fx_name _device_mesh"
OLDEST_LIGHTNING = (2, 6)


def check_torch() -> None:
    table = TORCH if hasattr(torch.autograd.Function.apply, "__func__") else TORCH | NATIVE_APPLY
    lacking = _lacking_in_modules(table) + _lacking("torch.Tensor", lambda: torch.Tensor, TENSOR)
    _refuse("torch", lacking + _lacking("torch.nn.Module", torch.nn.Module, MODULE))


def check_lightning(namespace: str, fabric: str) -> None:
    version = importlib.import_module(namespace).__version__
    # An installer sees to this for `lightning`, but not for the `pytorch-lightning` beside it.
    if tuple(map(int, version.split(".")[:2])) < OLDEST_LIGHTNING:
        raise PipeError(f"lightning_pipe needs {namespace} 2.6 or later, but this is {version}. Upgrade it.")
    table = {f"{namespace}.{module}": names for module, names in LIGHTNING.items()}
    _refuse(namespace, _lacking_in_modules(table | {f"{fabric}.{module}": names for module, names in FABRIC.items()}))


def check_trainer(trainer: Any, namespace: str) -> None:
    """Raise if the Trainer, LightningModule or torchmetrics' `Metric` lacks a private attribute that we use.

    Many are only written to, or read late, so their absence would go unnoticed.
    """
    module = importlib.import_module(namespace).LightningModule
    lacking = _lacking("Trainer", lambda: trainer, TRAINER) + _lacking("LightningModule", module, LIGHTNING_MODULE)
    _refuse(namespace, lacking)
    _refuse("torchmetrics", _lacking("Metric", torchmetrics.SumMetric, METRIC))


def _lacking_in_modules(table: Mapping[str, str]) -> list[str]:
    return [name for path in table for name in _lacking(path, partial(_module, path), table[path])]


def _module(path: str) -> Any:
    """Import a module by its dotted name. Those under `torch._C` can only be reached as attributes."""
    return attrgetter(path.removeprefix("torch."))(torch) if "._C" in path else importlib.import_module(path)


def _lacking(label: str, owner: Callable[..., Any], names: str) -> list[str]:
    lacking = []
    for name in names.split():
        try:
            attrgetter(name)(owner())
        except (AttributeError, ImportError):
            lacking.append(f"{label}.{name}")
    return lacking


def _refuse(package: str, lacking: list[str]) -> None:
    if lacking:
        version = importlib.import_module(package).__version__
        raise PipeError(
            f"{package} {version} lacks {', '.join(lacking)}, which lightning_pipe needs. Upgrade lightning_pipe, or "
            "install one of the tested versions in its docs/getting-started.md."
        )
