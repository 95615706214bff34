"""Implements the methods of Lightning's `Strategy` that the Trainer calls in a run, by delegating to other modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pipe.comm.script_ranks import as_process, as_replica, as_step
from lightning_pipe.compat import lightning_internals as internals
from lightning_pipe.compat import modes
from lightning_pipe.compat.lightning import LightningModule, Trainer, TrainerFn
from lightning_pipe.optim.state import complete_optimizers
from lightning_pipe.randomness import derive_seed
from lightning_pipe.runtime.allocator import keep_freed_memory
from lightning_pipe.runtime.pipeline import Pipeline
from lightning_pipe.trainer import checks
from lightning_pipe.trainer.arguments import Settings
from lightning_pipe.trainer.building import building_context
from lightning_pipe.trainer.data.batches import agreed_batch
from lightning_pipe.trainer.data.feeding import share_loader
from lightning_pipe.trainer.data.ranks import build_for_replicas
from lightning_pipe.trainer.lifecycle.checkpoints import Checkpoints
from lightning_pipe.trainer.lifecycle.hooks import Hooks
from lightning_pipe.trainer.mesh import expose_mesh, follow_replaced_weights, leave_dtensors_in_place
from lightning_pipe.trainer.ranks import RanksStrategy
from lightning_pipe.trainer.steps.metrics import sync_metrics_over_replicas
from lightning_pipe.trainer.steps.running import Steps
from lightning_pipe.trainer.steps.throughput import adapt_throughput_monitors
from lightning_pipe.weights.remote import updating
from lightning_pipe.weights.shards import converting_divided
from lightning_pipe.weights.store.registration import close_stores
from lightning_pipe.weights.store.store import store_of

T = TypeVar("T")


class TrainerAdapter(RanksStrategy):
    """The base of `PipeStrategy` that has Lightning's hooks for setting up, loading data, stepping and saving."""

    def __init__(self, settings: Settings, checkpoints: Checkpoints) -> None:
        super().__init__(settings.options, settings.backend, settings.timeout)
        self.checkpoints, self._saving = checkpoints, settings.saving
        self._shard_iterables: bool | None = None
        self._hooks: Hooks | None = None

    def gradient_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm of the whole model's gradient. Call it on all ranks, for example in on_before_optimizer_step."""
        with self._closed():
            return self.steps.updates.gradient_norm(norm_type)

    def _opened(self) -> AbstractContextManager[None]:
        """A context that opens the weight store, so that user code outside any hook can use other ranks' weights."""
        return nullcontext() if self._hooks is None else self._hooks.opened()

    def _closed(self) -> AbstractContextManager[None]:
        """A context that suspends access to other ranks' weights, so that the strategy can work on this rank's own.

        It closes the weight store, and opens it again afterwards if it was open, as in a hook.
        """
        return nullcontext() if self._hooks is None else self._hooks.closed()

    def _step(self, hook: str, run: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        assert self._hooks is not None
        with self._closed(), as_step(self.topology):
            batch = agreed_batch(batch, hook, self._hooks.overridden, self.topology)
            self.steps.follow_changes()
            return self.supervisor.step(run, batch, *rest)

    @property
    @override
    def _is_alone(self) -> bool:
        return self.checkpoints.is_abandoned

    @override
    def setup_environment(self) -> None:
        self._hooks = None
        super().setup_environment()
        module, topology = self.lightning_module, self.topology
        assert module is not None
        self.supervisor.begin(module.trainer, topology, self._options, **self._saving)
        self.checkpoints.begin(module.trainer, topology, self.checkpoint_io)
        expose_mesh(module, topology)

    @override
    @modes.profiled(False)
    def setup(self, trainer: Trainer) -> None:
        module, topology = self.lightning_module, self.topology
        assert self.accelerator is not None
        assert module is not None
        self.accelerator.setup(trainer)
        if self.syncs_batchnorm and trainer.state.fn == TrainerFn.FITTING:
            checks.refuse_sync_batchnorm()
        if topology.device.type == "cuda":
            checks.refuse_cuda_graphs(module)
        if trainer.world_size == 1 < topology.world.size:  # Lightning would have all processes write one file
            trainer.profiler.setup(stage=trainer.state.fn, local_rank=self.local_rank)  # type: ignore[attr-defined]
        self.checkpoints.loader.before_split()
        close_stores(store_of(topology), (*module.parameters(), *module.buffers()))
        with converting_divided(module):
            self.precision_plugin.convert_module(module)
        # Read without drawing, so that loaders shuffle as they would on one device.
        seed = topology.world.broadcast_object(derive_seed(torch.get_rng_state().numpy().tobytes()))
        self._steps = Steps(module, self._split(module), seed)
        self.model_to_device()
        self._steps.pipeline.placement.take_in_copies(trainer.callbacks)  # type: ignore[attr-defined]
        self._hooks = Hooks(trainer, self._steps)
        self.checkpoints.attach(self._steps)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            self.supervisor.during_run(self._steps.window.installed())
        self.setup_precision_plugin()
        adapt_throughput_monitors(trainer, topology)
        self._adapt_metrics()
        # Tensors made in inference mode keep no count of writes, and capture needs it.
        trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False
        trainer.predict_loop.inference_mode = False

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        """Call `configure_optimizers`, check its optimizers, and prepare them to update this rank's weights.

        A callback may call it again during a run, to replace them.
        """
        super().setup_optimizers(trainer)
        with self._closed():
            self.steps.pipeline.placement.members.agree_on_changes()
            self.steps.follow_changes()
            follow_replaced_weights(self.optimizers)
            complete_optimizers(self.optimizers, self.steps.module, self.topology.pipeline)
            checks.check_optimizers(self.optimizers, self.steps.module)
            self.steps.adopt_optimizers(self.optimizers)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self.checkpoints.is_abandoned:  # nothing will be saved, and asking the others would hide the first error
            return {}
        with self._closed():
            return super().optimizer_state(optimizer)

    @override
    def barrier(self, name: str | None = None) -> None:
        super().barrier(name)
        if not self._is_alone and not self._is_delegate:
            with self._closed():
                pass  # what a rank has changed alone reaches the others

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        """Broadcast an object from rank `src`. Batches that wait in a window of gradient accumulation run first.

        They go on waiting if it is a bool, since callbacks such as `Timer` broadcast one after every batch.
        """
        is_decision = isinstance(obj, bool) and self._steps is not None and not self._is_delegate
        with self.steps.window.polled() if is_decision else nullcontext():
            return super().broadcast(obj, src)

    def _split(self, module: LightningModule) -> Pipeline:
        return Pipeline(module, self.topology, self._options)

    @override
    def connect(self, model: Any) -> None:
        super().connect(model)
        if self._shard_iterables is None:
            self._shard_iterables = internals.adds_samplers(model.trainer)
        # The sampler that Lightning adds would shuffle even for a single replica.
        if self.distributed_sampler_kwargs["num_replicas"] == 1:
            internals.stop_adding_samplers(model.trainer)
        internals.wrap_loader_requests(model.trainer, self._build_loaders)

    def _build_loaders(self, build: Callable[[], Any]) -> Any:
        adds_samplers = bool(self._shard_iterables)
        with self._opened():
            return build_for_replicas(build, self.topology, adds_samplers=adds_samplers)

    def _adapt_metrics(self) -> None:
        assert self.lightning_module is not None
        callbacks = self.lightning_module.trainer.callbacks  # type: ignore[attr-defined]
        sync_metrics_over_replicas([self.lightning_module, *callbacks], self.topology.replicas)
        self.steps.metrics.refresh()

    def _on_loop_start(self) -> None:
        self._adapt_metrics()
        self.supervisor.on_loop_start()
        assert self._hooks is not None
        with self._closed():
            self.steps.updates.gather_weights()
            self._hooks.align()

    on_validation_start = on_test_start = on_predict_start = _on_loop_start

    @override
    def on_train_start(self) -> None:
        self._on_loop_start()
        self.checkpoints.on_train_start()
        if self.root_device.type == "cpu":
            keep_freed_memory()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.steps.window.poll()
        self.checkpoints.check()

    @override
    def teardown(self) -> None:
        self.supervisor.end()
        self.checkpoints.end()
        assert self.lightning_module is not None
        with nullcontext() if self._hooks is None else self._hooks.end():
            if self._steps is not None:
                self._steps.updates.close()
            with leave_dtensors_in_place(self.lightning_module):
                super().teardown()

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.checkpoints.module_state(self._opened)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        with self._closed():
            self.checkpoints.save(checkpoint, filepath, storage_options)

    @override
    def remove_checkpoint(self, filepath: str | Path) -> None:
        self.checkpoints.remove(filepath)

    @override
    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoints.load(checkpoint_path, weights_only)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with self._closed():
            self.checkpoints.loader.load_weights(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with self._closed():
            self.checkpoints.loader.load_training_state(checkpoint)

    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return building_context(self.precision_plugin, empty_init)

    @override
    def model_to_device(self) -> None:
        assert self.lightning_module is not None
        with leave_dtensors_in_place(self.lightning_module):
            self.lightning_module.to(self.root_device)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module is not None
        predicting = self.lightning_module.trainer.predicting
        return share_loader(
            dataloader,
            self.topology,
            shard_iterables=bool(self._shard_iterables),
            predicting=predicting,
            exchanging=lambda: nullcontext() if self._steps is None else self._steps.window.polled(),
        )

    @override
    def training_step(self, *args: Any) -> Any:
        assert self._hooks is not None
        with self._closed():
            self._hooks.align()
            return self._step("training_step", self.steps.train, *args)

    @override
    def validation_step(self, *args: Any) -> Any:
        return self._step("validation_step", partial(self.steps.evaluate, "validation_step"), *args)

    @override
    def test_step(self, *args: Any) -> Any:
        return self._step("test_step", partial(self.steps.evaluate, "test_step"), *args)

    @override
    def predict_step(self, *args: Any) -> Any:
        return self._step("predict_step", partial(self.steps.evaluate, "predict_step"), *args)

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        # The pass may exchange gradients, which other threads than this one must not.
        assert self._hooks is not None
        with torch.autograd.set_multithreading_enabled(False):
            return self._hooks.backward(partial(super().backward, closure_loss, optimizer, *args, **kwargs))

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._closed(), self.steps.updates.accumulating_gradients():
            yield
        self.steps.window.open_if_waiting()

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with self.steps.manual.updating(optimizer, closure) as resumed:

            def run_closure() -> Any:
                with as_process(self.topology), updating(False):
                    self.steps.window.poll()
                    return resumed and resumed()

            # Each rank updates its own weights, so an optimizer's collectives are between the replicas.
            with self._closed(), self.steps.updates.stepping(optimizer), as_replica(self.topology), updating():
                self.steps.window.intercept()  # an optimizer may use the weights before it calls the closure
                return super().optimizer_step(optimizer, run_closure, model, **kwargs)
