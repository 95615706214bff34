"""Which submodules are units, run whole by one rank, and which are opened, so that their body is glue."""

import difflib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn
from torchmetrics import Metric

from lightning_pipe.compat.bitsandbytes import named_scales
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.graph.weights import Unit

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _children_with_weights(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the named children that contain parameters, except torchmetrics metrics, which every rank keeps."""
    for name, child in module.named_children():
        if not isinstance(child, Metric) and _has_weights(child):
            yield name, child


def _has_weights(module: nn.Module) -> bool:
    return (
        next(module.parameters(recurse=False), None) is not None
        or next(_children_with_weights(module), None) is not None
    )


def can_open(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _is_namespace(module: nn.Module) -> bool:
    """Whether the module is only a container, such as a ModuleList, with no `forward` of its own."""
    return can_open(module) and type(module).forward is nn.Module.forward and "forward" not in module.__dict__


def _can_cut_inside(module: nn.Module, parent: nn.Module) -> bool:
    """Whether the planner may open this module, to cut between its children.

    A member of a list, such as a transformer block, stays whole unless it contains a list of layers itself.
    """
    parts = len(list(_children_with_weights(module)))
    if not can_open(module) or parts < 1 + (next(module.parameters(recurse=False), None) is not None):
        return False
    if not isinstance(parent, _LISTS):
        return True
    return any(isinstance(inner, _LISTS) and len(list(_children_with_weights(inner))) > 1 for inner in module.modules())


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """A model's repeated blocks, such as transformer layers: the members of its outermost ModuleLists and the like.

    Where such a member is itself a list of blocks, as a ResNet's stage is, those are taken instead.
    """
    blocks = []
    for _, child in _children_with_weights(module):
        holds_blocks = isinstance(child, _LISTS) and any(
            next(_children_with_weights(part), None) for _, part in _children_with_weights(child)
        )
        is_block = isinstance(module, _LISTS) and not holds_blocks and not _is_namespace(child)
        blocks += [child] if is_block else blocks_of(child)
    return blocks


class UnitTree:
    """The units of a model: the children of its opened modules that have weights. The root is always opened."""

    def __init__(self, root: nn.Module, weight_names: Mapping[int, str], opened: Sequence[nn.Module] = ()) -> None:
        self.root = root
        self.opened: dict[nn.Module, None] = dict.fromkeys([root, *opened])
        self.units: dict[str, Unit] = {}
        self._parents: dict[nn.Module, nn.Module] = {}
        self._weight_names = weight_names
        self._collect("", root)

    def _collect(self, prefix: str, module: nn.Module) -> None:
        for name, child in _children_with_weights(module):
            if child in self._parents or child is self.root:
                continue
            self._parents[child] = module
            if child in self.opened or _is_namespace(child):
                self.opened[child] = None
                self._collect(f"{prefix}{name}.", child)
            else:
                tensors = [*child.parameters(), *child.buffers(), *named_scales(child).values()]
                weights = tuple(self._weight_names[id(each)] for each in tensors if id(each) in self._weight_names)
                self.units[prefix + name] = Unit(prefix + name, child, weights)

    def opening(self, modules: Sequence[nn.Module]) -> "UnitTree":
        return UnitTree(self.root, self._weight_names, [*self.opened, *filter(can_open, modules)])

    def too_large(self, sizes: Mapping[str, float], stages: int) -> list[nn.Module]:
        """The units that should be opened: those larger than half an average stage, if they can be cut inside."""
        limit = sum(sizes.values()) / (2 * stages)
        return [
            unit.module
            for name, unit in self.units.items()
            if sizes.get(name, 0) > limit and _can_cut_inside(unit.module, self._parents[unit.module])
        ]

    def divided(self, stages: int, split_points: Sequence[str]) -> "UnitTree":
        """A new tree in which units too large for this many stages, and the split points' ancestors, are opened."""
        paths = [point.partition("#")[0].split(".") for point in split_points]
        above = [self.root.get_submodule(".".join(path[:depth])) for path in paths for depth in range(len(path))]
        tree = self.opening(above)
        while large := tree.too_large({name: size_of(unit.module) for name, unit in tree.units.items()}, stages):
            tree = tree.opening(large)
        return tree


def resolve_split_points(root: nn.Module, points: Sequence[str]) -> list[str]:
    """Check the module names in `split_points`, and replace one without weights by the next that has some."""
    modules = dict(root.named_modules(remove_duplicate=False))
    names = list(modules)
    weights = {name for name, _ in (*root.named_parameters(), *root.named_buffers())}
    resolved = []
    for point in points:
        name = point.partition("#")[0]
        if name in weights or (name and name in modules and _has_weights(modules[name])):
            resolved.append(point)
        elif name and name in modules:
            later = [each for each in names[names.index(name) :] if _has_weights(modules[each])]
            if not later:
                raise PipeConfigError(f"No parameters follow the split point `{point}`. Choose an earlier module.")
            resolved.append(later[0])
        else:
            nearest = difflib.get_close_matches(name, names[1:], n=1, cutoff=0)
            hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
            raise PipeConfigError(
                f"split_points names `{point}`, which is no submodule of {type(root).__name__}.{hint}"
            )
    return resolved
