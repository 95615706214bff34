"""Wraps every private name of torch and Lightning that the package uses, and hides differences between versions."""

from lightning_pipe.compat import required

required.check_torch()
