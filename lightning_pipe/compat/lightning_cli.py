"""Apart from the rest of Lightning's names, because importing these takes time and changes jsonargparse."""

from typing import TYPE_CHECKING

from lightning_pipe.compat.lightning import DEFAULT_NAMESPACE

if TYPE_CHECKING or DEFAULT_NAMESPACE == "lightning.pytorch":
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
else:
    from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

__all__ = ["LightningArgumentParser", "LightningCLI"]
