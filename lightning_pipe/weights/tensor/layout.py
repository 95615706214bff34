"""What a plan means for the modules around the layers that it names."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby

from torch import nn

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.tensor import layers
from lightning_pipe.weights.tensor.axis import Axis
from lightning_pipe.weights.tensor.blocks import Region, SequenceBlock, head_counts
from lightning_pipe.weights.tensor.styles import (
    BY_FEATURE,
    BY_TOKEN,
    COLWISE,
    GATHERING,
    REPLICATED,
    ROWWISE,
    SPLITTING,
    SUMMED,
    Styles,
    check_width,
    dimensions,
    follow_ties,
)

_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "dim_head")


@dataclass
class TensorLayout:
    """The same on all ranks. Building it checks the plan, and changes nothing."""

    root: nn.Module
    styles: Styles
    size: int
    sequence_parallel: bool
    # Modules that the pipeline would rather cut through.
    opened: Collection[nn.Module]
    regions: list[nn.Module] = field(init=False)
    rows: list[list[nn.Module]] = field(init=False)  # of blocks that divide the sequence
    in_rows: set[nn.Module] = field(init=False)

    def __post_init__(self) -> None:
        self.names = {module: name for name, module in self.root.named_modules()}
        self._parents = {child: parent for parent in reversed(self.names) for child in parent.children()}
        self.styles = follow_ties(self.root, self.styles)
        self.regions = self._find_regions()
        self.rows = self._find_rows() if self.sequence_parallel else []
        self.in_rows = {part for row in self.rows for block in row for part in block.modules()}
        self._sum_gradients_of_shares()
        for module, style in self.styles.items():
            for key, dim in dimensions(module, style).items():
                check_width(f"{self.names[module]}.{key}", module.get_parameter(key), dim, self.size)

    def closed(self) -> set[nn.Module]:
        """The modules that only their holders can run, and so must not become glue."""
        styled = [module for module, style in self.styles.items() if style != REPLICATED]
        return {*styled, *self.regions, *(block for row in self.rows for block in row)}

    def divisions(self) -> dict[int, int | None]:
        """By the id of each weight that a named style turns into a DTensor, the dimension that is divided."""
        return {
            id(module.get_parameter(key)): dim
            for module, style in self.styles.items()
            if isinstance(style, str)
            for key, dim in dimensions(module, style, module in self.in_rows).items()
        }

    def install(self, axis: Axis) -> None:
        for module, style in self.styles.items():
            if style in (COLWISE, GATHERING):
                layers.Colwise(module, axis, style == GATHERING, module in self.in_rows)
            elif style in (ROWWISE, SPLITTING):
                layers.Rowwise(module, axis, style == SPLITTING, module in self.in_rows)
            elif style in (BY_TOKEN, BY_FEATURE):
                (layers.EmbeddingRowwise if style == BY_TOKEN else layers.EmbeddingColwise)(module, axis)
            elif style == SUMMED:
                layers.SummedGradients(module, axis)
        for region in self.regions:
            Region(region, axis, self.names[region], bool(self._within(region, COLWISE)), region in self.in_rows)
        for row in self.rows:
            for block in row:
                SequenceBlock(block, axis, self.names[block], block is not row[0], block is not row[-1])

    def _within(self, module: nn.Module, *styles: str) -> list[nn.Module]:
        return [part for part in module.modules() if self.styles.get(part) in styles]

    def _callers(self, module: nn.Module) -> list[nn.Module]:
        """The modules around it that have code, the nearest first."""
        found = []
        while module is not self.root:
            module = self._parents[module]
            if module is self.root or type(module).forward is not nn.Module.forward:
                found.append(module)
        return found

    def _find_regions(self) -> list[nn.Module]:
        regions: dict[nn.Module, None] = {}
        for module in self._within(self.root, ROWWISE, *[SPLITTING] * self.sequence_parallel):
            is_whole = self.styles[module] == SPLITTING
            around = [each for each in self._callers(module) if self._within(each, GATHERING if is_whole else COLWISE)]
            if not around and not is_whole:
                raise self._unpaired(module, COLWISE, SPLITTING)
            regions |= dict.fromkeys(around[:1])
        for module in self._within(self.root, COLWISE):
            if regions.keys().isdisjoint(self._callers(module)):
                raise self._unpaired(module, ROWWISE, GATHERING)
        for region in regions:
            self._check_heads(region)
        return [region for region in regions if not self._is_glue(region)]

    def _is_glue(self, region: nn.Module) -> bool:
        """Whether it is a whole network of pairs of layers, which the pipeline must be free to cut."""
        is_glue = region is self.root or (region in self.opened and len(self._within(region, ROWWISE, SPLITTING)) > 1)
        if is_glue and head_counts(region):
            raise PipeConfigError(
                f"{type(region).__name__} has heads, and is too large a part of the model to run on one stage. Move "
                "each attention, with its colwise and rowwise layers, into a submodule of its own."
            )
        return is_glue

    def _unpaired(self, module: nn.Module, partner: str, instead: str) -> PipeConfigError:
        return PipeConfigError(
            f"`{self.names[module]}` is {self.styles[module]}, but no {partner} layer goes with it. Add that to "
            f"tensor_parallel_plan, or use {instead}."
        )

    def _check_heads(self, region: nn.Module) -> None:
        for layer in self._within(region, COLWISE):
            parent = self._callers(layer)[0]
            counts = head_counts(parent)
            features = layer.get_parameter("weight").shape[dimensions(layer, COLWISE)["weight"] or 0]
            for width in (vars(parent).get(key) for key in _HEAD_WIDTHS):
                if type(width) is int and width > 0 and features % width == 0:
                    counts[f"in `{self.names[layer].rpartition('.')[2]}`"] = features // width
            for where, count in counts.items():
                if count % self.size:
                    raise PipeConfigError(
                        f"`{self.names[parent]}` has {count} heads ({where}), which tensor_parallel_size={self.size} "
                        "does not divide. Choose a size that does, or leave its layers out of tensor_parallel_plan."
                    )

    def _find_rows(self) -> list[list[nn.Module]]:
        lists = (nn.ModuleList, nn.Sequential)
        around = [self._callers(region)[:-1] for region in self.regions]
        members = [[each for each in callers if isinstance(self._parents[each], lists)] for callers in around]
        blocks = {each[0] for each in members if each}
        blocks = {block for block in blocks if blocks.isdisjoint(self._callers(block))}
        if not blocks:
            raise PipeConfigError(
                f"sequence_parallel needs blocks in a ModuleList or Sequential, with submodules that the plan makes "
                f"colwise and rowwise by name, and {type(self.root).__name__} has none. Turn sequence_parallel off."
            )
        containers = [module for module in self.names if isinstance(module, lists)]
        rows = [list(row) for each in containers for is_row, row in groupby(each, blocks.__contains__) if is_row]
        in_order = [block for row in rows for block in row]
        for block in blocks:
            if in_order.count(block) > 1:
                raise PipeConfigError(f"`{self.names[block]}` is listed several times. Turn sequence_parallel off.")
        return rows

    def _sum_gradients_of_shares(self) -> None:
        summed = {part for module in self._within(self.root, SUMMED) for part in module.modules()}
        for module in self.names:
            style = self.styles.get(module, REPLICATED)
            if module in self.in_rows and (not isinstance(style, str) or style in (BY_TOKEN, BY_FEATURE)):
                raise PipeConfigError(
                    f"`{self.names[module]}` has the style {style!r}, which cannot be part of a block under "
                    "sequence_parallel. Use the named styles for linear layers, or turn sequence_parallel off."
                )
            has_weights = next(module.parameters(recurse=False), None) is not None
            if style == REPLICATED and has_weights and (module in self.in_rows or module in summed):
                self.styles[module] = SUMMED
        follow_ties(self.root, self.styles)
