"""Every private name of torch and Lightning, and what differs between their versions and between those of Python."""

from lightning_pipe.compat import required

required.check_torch()
