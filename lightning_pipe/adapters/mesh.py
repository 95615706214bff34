"""Gives the module the device mesh that it would have under ModelParallelStrategy."""

from lightning.pytorch import LightningModule

from lightning_pipe.comm import Topology


def expose_mesh(module: LightningModule, topology: Topology) -> None:
    """`module.device_mesh` spans the ranks that hold the same stages as this one."""
    module._device_mesh = topology.mesh["data_parallel", "tensor_parallel"]
