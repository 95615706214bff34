"""Imports LightningCLI from the installed Lightning. It is separate, since that is slow and patches jsonargparse."""

from typing import TYPE_CHECKING

from lightning_pipe.compat.lightning import DEFAULT_NAMESPACE

if TYPE_CHECKING or DEFAULT_NAMESPACE == "lightning.pytorch":
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
else:
    from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

__all__ = ["LightningArgumentParser", "LightningCLI"]
