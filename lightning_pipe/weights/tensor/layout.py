"""Finds from the layers' styles which attentions, MLPs and blocks run on shares, and checks that they can."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.tensor import layers
from lightning_pipe.weights.tensor.axis import Axis
from lightning_pipe.weights.tensor.blocks import Region, SequenceBlock, head_counts
from lightning_pipe.weights.tensor.experts import Experts, Mixture
from lightning_pipe.weights.tensor.styles import (
    BY_FEATURE,
    BY_HEAD,
    BY_TOKEN,
    COLWISE,
    EXPERTS,
    GATHERING,
    LATENT,
    REPLICATED,
    ROWWISE,
    SPLITTING,
    SUMMED,
    OwnWeights,
    Styles,
    check_width,
    dimensions,
    follow_ties,
)

_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "dim_head")
_SHARED_KEY_WIDTH = "qk_rope_head_dim"


def _has_linear(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Linear) for part in module.modules())


@dataclass
class TensorLayout:
    """A `tensor_parallel_plan` worked out for a model: each module's style, and the modules that run on shares.

    `regions` are the attentions and MLPs. Building it checks the plan, and only `install` changes the model.
    """

    root: nn.Module
    styles: Styles
    size: int
    sequence_parallel: bool
    # Modules that the pipeline would rather cut through.
    opened: Collection[nn.Module]
    regions: list[nn.Module] = field(init=False)
    chains: list[list[nn.Module]] = field(init=False)  # of blocks that divide the sequence
    mixtures: list[nn.Module] = field(init=False)  # in those blocks, the modules that join it again for their experts
    sequence_sharded: set[nn.Module] = field(init=False)  # the modules that run on a share of the sequence

    def __post_init__(self) -> None:
        self.names = {module: name for name, module in self.root.named_modules()}
        self._parents = {child: parent for parent in reversed(self.names) for child in parent.children()}
        self.styles = follow_ties(self.root, self.styles)
        self._shared_heads = self._find_shared_heads()
        self.regions = self._find_regions()
        self.chains = self._find_chains() if self.sequence_parallel else []
        self.sequence_sharded = {part for chain in self.chains for block in chain for part in block.modules()}
        self.mixtures = self._find_mixtures()
        self.sequence_sharded -= {part for mixture in self.mixtures for part in mixture.modules()}
        self._sum_gradients_of_shares()
        self._key_widths = {module: self._key_width(module) for module in self._within(self.root, LATENT)}
        for module, style in self.styles.items():
            for key, dim in dimensions(module, style).items():
                check_width(f"{self.names[module]}.{key}", module.get_parameter(key), dim, self.size)

    def closed(self) -> set[nn.Module]:
        """The modules that run on shares of their weights or inputs, and must therefore be units, never opened."""
        styled = [module for module, style in self.styles.items() if style != REPLICATED]
        return {*styled, *self.regions, *(block for chain in self.chains for block in chain)}

    def divisions(self) -> dict[int, int | None]:
        """Map the `id` of each weight that will be a DTensor to its divided dimension, or to None if it is replicated.

        Weights under a torch `ParallelStyle` are left out.
        """
        return {
            id(module.get_parameter(key)): dim
            for module, style in self.styles.items()
            if not isinstance(style, ParallelStyle)
            for key, dim in dimensions(module, style, module in self.sequence_sharded).items()
        }

    def install(self, axis: Axis) -> None:
        for module, style in self.styles.items():
            if module in self._shared_heads:
                layers.SharedHeads(module, axis, self._shared_heads[module], module in self.sequence_sharded)
            elif style in (COLWISE, GATHERING):
                layers.Colwise(module, axis, style == GATHERING, module in self.sequence_sharded)
            elif style in (ROWWISE, SPLITTING):
                layers.Rowwise(module, axis, style == SPLITTING, module in self.sequence_sharded)
            elif style in (BY_TOKEN, BY_FEATURE):
                (layers.EmbeddingRowwise if style == BY_TOKEN else layers.EmbeddingColwise)(module, axis)
            elif style == SUMMED or isinstance(style, OwnWeights):
                layers.LocalWeights(module, axis)
            elif style == LATENT:
                layers.LatentProjection(module, axis, self._key_widths[module])
            elif style == EXPERTS:
                Experts(module, axis, self.names[module])
        for region in self.regions:
            keys = min(self._shared_heads.get(part, self.size) for part in region.modules())
            Region(
                region,
                axis,
                self.names[region],
                self._on_own_heads(region),
                region in self.sequence_sharded,
                self.size // keys,
            )
        for mixture in self.mixtures:
            Mixture(mixture, axis, self.names[mixture])
        for chain in self.chains:
            for block in chain:
                SequenceBlock(block, axis, self.names[block], block is not chain[0], block is not chain[-1])

    def _within(self, module: nn.Module, *styles: str) -> list[nn.Module]:
        return [part for part in module.modules() if self.styles.get(part) in styles]

    def _on_own_heads(self, region: nn.Module) -> list[nn.Module]:
        """The submodules of the attention `region` that see only this rank's heads, and so need lower head counts.

        Those whose linear layers are all undivided are left out.
        """
        if not self._within(region, COLWISE):
            return []
        apart = [part for part in region.modules() if _has_linear(part) and not self._within(part, COLWISE, ROWWISE)]
        whole = {inner for part in apart for inner in part.modules()}
        return [part for part in region.modules() if part not in whole]

    def _callers(self, module: nn.Module) -> list[nn.Module]:
        """The ancestors that may call the module, nearest first: the root, and all others that have a `forward`."""
        found = []
        while module is not self.root:
            module = self._parents[module]
            if module is self.root or type(module).forward is not nn.Module.forward:
                found.append(module)
        return found

    def _heads_of(self, layer: nn.Module) -> int | None:
        """How many attention heads a colwise layer computes, if its parent has an attribute such as `head_dim`."""
        features = layer.get_parameter("weight").shape[dimensions(layer, COLWISE)["weight"] or 0]
        widths = map(vars(self._callers(layer)[0]).get, _HEAD_WIDTHS)
        return next((features // each for each in widths if type(each) is int and each and features % each == 0), None)

    def _find_shared_heads(self) -> dict[nn.Module, int]:
        """Find the projections, such as grouped-query keys, whose heads are each shared by several tensor ranks.

        Maps those to their number of heads. Only the style "unit_colwise" allows it, which becomes colwise in `styles`.
        """
        counts = {layer: self._heads_of(layer) for layer in self._within(self.root, BY_HEAD)}
        self.styles |= dict.fromkeys(counts, COLWISE)
        return {
            layer: count for layer, count in counts.items() if count and count < self.size and not self.size % count
        }

    def _key_width(self, layer: nn.Module) -> int:
        attention = self._callers(layer)[0]
        width = getattr(attention, _SHARED_KEY_WIDTH, getattr(getattr(attention, "config", 0), _SHARED_KEY_WIDTH, None))
        if not isinstance(width, int):
            raise PipeConfigError(
                f"`{self.names[layer]}` is {LATENT}, so the module around it needs the attribute {_SHARED_KEY_WIDTH}: "
                "how many of the layer's last features all heads use as a key."
            )
        return width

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
        """Whether a module that calls colwise and rowwise layers is to be opened, and not run as one attention or MLP.

        So it is for the root, and for a module with several such pairs that the pipeline wants to cut through.
        """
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
            shared = {self._shared_heads.get(each) for each in parent.modules()}
            counts = {where: count for where, count in counts.items() if count not in shared}
            if layer not in self._shared_heads:
                counts[f"in `{self.names[layer].rpartition('.')[2]}`"] = self._heads_of(layer) or 0
            for where, count in counts.items():
                if count % self.size:
                    raise PipeConfigError(
                        f"`{self.names[parent]}` has {count} heads ({where}), which tensor_parallel_size={self.size} "
                        "does not divide. Choose a size that does, or leave its layers out of tensor_parallel_plan. "
                        f"Keys and values with fewer heads than ranks can be {BY_HEAD}."
                    )

    def _find_chains(self) -> list[list[nn.Module]]:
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
        chains = [
            list(chain) for each in containers for is_chain, chain in groupby(each, blocks.__contains__) if is_chain
        ]
        in_order = [block for chain in chains for block in chain]
        for block in blocks:
            if in_order.count(block) > 1:
                raise PipeConfigError(f"`{self.names[block]}` is listed several times. Turn sequence_parallel off.")
        return chains

    def _find_mixtures(self) -> list[nn.Module]:
        mixtures = {
            self._callers(each)[0]: None for each in self._within(self.root, EXPERTS) if each in self.sequence_sharded
        }
        for block in (block for chain in self.chains for block in chain if block in mixtures):
            raise PipeConfigError(
                f"`{self.names[block]}` calls its experts itself, so its router would see a share of the sequence. "
                "Turn sequence_parallel off, or move the router and the experts into a submodule."
            )
        return [each for each in mixtures if mixtures.keys().isdisjoint(self._callers(each))]

    def _sum_gradients_of_shares(self) -> None:
        summed = {part for module in self._within(self.root, SUMMED, EXPERTS) for part in module.modules()}
        for module in self.names:
            style = self.styles.get(module, REPLICATED)
            if module in self.sequence_sharded and (
                isinstance(style, ParallelStyle) or style in (BY_TOKEN, BY_FEATURE)
            ):
                raise PipeConfigError(
                    f"`{self.names[module]}` has the style {style!r}, which cannot be part of a block under "
                    "sequence_parallel. Use the named styles for linear layers, or turn sequence_parallel off."
                )
            has_weights = next(module.parameters(recurse=False), None) is not None
            is_partial = module in self.sequence_sharded or module in summed
            if style in (REPLICATED, LATENT) and has_weights and is_partial:
                self.styles[module] = SUMMED
            elif isinstance(style, OwnWeights) and is_partial:
                whole = dict.fromkeys(key for key, _ in module.named_parameters(recurse=False))
                self.styles[module] = OwnWeights(whole | dict(style.dimensions))
        follow_ties(self.root, self.styles)
