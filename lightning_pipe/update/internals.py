"""Every private name of torch that the update relies on. tests/update/test_internals.py pins them."""

from torch.optim import Optimizer

# The attributes in which a tensor keeps its hooks.
GRADIENT_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hook_table_names(optimizer: Optimizer) -> list[str]:
    return [name for name in vars(optimizer) if name.endswith("_hooks")]
