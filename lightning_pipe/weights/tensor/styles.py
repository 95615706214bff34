"""Which style each submodule gets, and along which dimension that divides its weights."""

import difflib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from lightning_pipe.compat.internals import COMPILED
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.tensor.layers import is_transposed

COLWISE, GATHERING = "colwise", "colwise_gather_output"
ROWWISE, SPLITTING = "rowwise", "rowwise_split_input"
BY_TOKEN, BY_FEATURE = "embedding_rowwise", "embedding_colwise"
SUMMED, REPLICATED = "replicated_with_grad_allreduce", "replicate"
BY_HEAD, LATENT, EXPERTS = "unit_colwise", "mla_kv_a_proj", "ep_dispatch_experts"
STYLES = (COLWISE, ROWWISE, GATHERING, SPLITTING, BY_HEAD, LATENT, EXPERTS, BY_TOKEN, BY_FEATURE, SUMMED, REPLICATED)
# Further names from transformers. Here a module finds its divided weights without being told, routers stay whole, and
# experts are always divided by expert.
_SYNONYMS = {
    "colwise_rep": GATHERING, "rowwise_rep": SPLITTING, "unit_rowwise": ROWWISE, "moe_tp_experts": EXPERTS,
    "local_params": REPLICATED, "ep_router": REPLICATED,
}  # fmt: skip
_FOR_EMBEDDINGS = {COLWISE: BY_FEATURE, ROWWISE: BY_TOKEN}


@dataclass(frozen=True)
class OwnWeights:
    """The style of a module that is no linear layer but has divided parameters, such as a value for each head."""

    dimensions: Mapping[str, int | None]  # None for a whole one whose gradient is summed


Style = str | OwnWeights | ParallelStyle
Styles = dict[nn.Module, Style]


def given_styles(root: nn.Module, plan: Mapping[str, Any]) -> Styles:
    """Each module's style by `tensor_parallel_plan`. A pattern matches the end of a name, and the last match counts."""
    for pattern in plan:
        if not _matching(root, pattern, anchored=False):
            depth = pattern.count(".") + 1
            ends = {".".join("*" if each.isdigit() else each for each in path[-depth:]) for path, _ in _paths(root)}
            nearest = difflib.get_close_matches(pattern, sorted(ends), n=1, cutoff=0)
            hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
            raise PipeConfigError(
                f"tensor_parallel_plan has `{pattern}`, which matches no submodule of {type(root).__name__}.{hint}"
            )
    return _resolved(root, plan, is_shipped=False)


def shipped_styles(root: nn.Module, size: int, prefix: str = "") -> Styles:
    """Each module's style by the `tp_plan` and `ep_plan` that Hugging Face models come with.

    It uses the outermost submodules that have one. A vocabulary or experts that `size` ranks cannot share stay whole.
    """
    plans = (getattr(root, name, None) for name in ("tp_plan", "ep_plan"))
    plan = {pattern: style for each in plans if isinstance(each, Mapping) for pattern, style in each.items()}
    # A wrapper, such as peft's, may hand on the plan of the model inside it, whose names are not its own.
    if not (styles := _resolved(root, plan, True, prefix)):
        for name, child in root.named_children():
            styles |= shipped_styles(child, size, f"{prefix}{name}.")
        return styles
    # Nobody chose the vocabulary to suit the tensor size, so an odd one stays whole.
    tables = [module for module, style in styles.items() if style == BY_TOKEN]
    odd = {len(table.weight) for table in tables if len(table.weight) % size}  # type: ignore[arg-type]
    whole = [module for module, style in styles.items() if style in (BY_TOKEN, GATHERING) and _rows(module) in odd]
    unfit = [module for module, style in styles.items() if _is_unfit(module, style, size)]
    if unfit:
        name = next(name for name, module in root.named_modules(prefix=prefix.rstrip(".")) if module is unfit[0])
        warnings.warn(
            f"{len(unfit)} modules, such as `{name}`, stay whole on every tensor rank: tensor_parallel_size={size} "
            "does not divide their experts, or they are linear layers with code of their own.",
            stacklevel=2,
        )
    kept = {id(weight) for module in (*whole, *unfit) for weight in module.parameters()}
    return {module: style for module, style in styles.items() if kept.isdisjoint(map(id, module.parameters(False)))}


def _rows(module: nn.Module) -> int:
    return len(getattr(module, "weight", ()))


def _is_unfit(module: nn.Module, style: Style, size: int) -> bool:
    """Whether a module cannot take its style from the model's own `tp_plan`, and is to stay whole instead.

    So it is for experts that `size` ranks cannot share evenly, and a "colwise_gather_output" layer with custom code.
    """
    if style == EXPERTS:
        return expert_count(module) % size != 0
    return style == GATHERING and not _can_take(module, GATHERING)


def _paths(root: nn.Module) -> Iterator[tuple[list[str], nn.Module]]:
    for name, module in root.named_modules(remove_duplicate=False):
        if name and COMPILED not in dict(module.named_children()):  # as if nothing were compiled
            yield [part for part in name.split(".") if part != COMPILED], module


def _matching(root: nn.Module, pattern: str, anchored: bool) -> list[tuple[str, nn.Module, str | None]]:
    """What a pattern of a tensor-parallel plan matches: all of a dotted name if `anchored`, and else its end.

    Returns submodules as (name, module, None) or, if there are none, parameters as (name, module, key).
    """
    parts, paths = pattern.split("."), list(_paths(root))

    def matches(path: list[str]) -> bool:
        fits = len(path) == len(parts) if anchored else len(path) >= len(parts)
        return fits and all(map(fnmatchcase, path[-len(parts) :], parts))

    return [(".".join(path), module, None) for path, module in paths if matches(path)] or [
        (".".join([*path, key]), module, key)
        for path, module in paths
        for key, _ in module.named_parameters(recurse=False)
        if matches([*path, key])
    ]


def _resolved(root: nn.Module, plan: Mapping[str, Any], is_shipped: bool, prefix: str = "") -> Styles:
    """Match a tensor-parallel plan's patterns against the model, and return each module's style.

    `is_shipped` marks the model's own `tp_plan`, whose patterns match whole names. A pattern that names a parameter
    gives its module the style `OwnWeights`, which divides single parameters.
    """
    styles: Styles = {}
    entries: dict[tuple[nn.Module, str], tuple[str, Any]] = {}
    for pattern, style in plan.items():
        for name, module, key in _matching(root, pattern, anchored=is_shipped):
            if key is None:
                is_optional = is_shipped and style == GATHERING and not isinstance(module, nn.Embedding)
                styles[module] = style if is_optional else _checked(prefix + name, module, style)
            else:
                entries[module, key] = prefix + name, style
    in_experts = {part for module, style in styles.items() if style == EXPERTS for part in module.modules()}
    for (module, key), (name, style) in entries.items():
        if style == REPLICATED or styles.get(module) == EXPERTS:
            continue
        earlier = styles.get(module, REPLICATED)
        is_free = earlier in (REPLICATED, SUMMED) or isinstance(earlier, OwnWeights)
        if not is_free or (module not in in_experts and style not in (COLWISE, ROWWISE)):
            raise PipeConfigError(
                f"The tensor-parallel plan gives the parameter `{name}` the style {style!r}. A parameter can be "
                f"colwise or rowwise in a module without a style, or grouped_gemm in one that is {EXPERTS}."
            )
        dim = 0 if module in in_experts else max(module.get_parameter(key).ndim - 1 - (style == COLWISE), 0)
        styles[module] = OwnWeights({**getattr(earlier, "dimensions", {}), key: dim})
    return styles


def _checked(name: str, module: nn.Module, style: Any) -> Style:
    if isinstance(style, ParallelStyle):
        return style
    style = _SYNONYMS.get(str(style), style)
    if style not in STYLES:
        nearest = difflib.get_close_matches(str(style), STYLES, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise PipeConfigError(
            f"The tensor-parallel plan gives `{name}` the style {style!r}.{hint} Give a tensor_parallel_plan with "
            f"styles from {', '.join(STYLES)}, or ParallelStyle objects."
        )
    if isinstance(module, nn.Embedding):
        style = _FOR_EMBEDDINGS.get(style, style)
    if style == EXPERTS:
        if not expert_count(module):
            raise PipeConfigError(
                f"The tensor-parallel plan makes `{name}` {style}, which takes a module whose own parameters are "
                f"stacks of matrices, one for each expert, but it is a {type(module).__name__}. Make the layers of "
                "separate experts colwise and rowwise in tensor_parallel_plan."
            )
    elif style not in (SUMMED, REPLICATED, LATENT) and not _can_take(module, style):
        needed = "an nn.Linear with its usual forward"
        if style in (BY_TOKEN, BY_FEATURE):
            needed = "an nn.Embedding without sparse, max_norm or scale_grad_by_freq"
        raise PipeConfigError(
            f"The tensor-parallel plan makes `{name}` {style}, which takes {needed} and no further weights, but it is "
            f"a {type(module).__name__}. Name such a layer in tensor_parallel_plan, or leave it out."
        )
    return str(style)


def _can_take(module: nn.Module, style: str) -> bool:
    own = {name for name, _ in module.named_parameters()}
    if style in (BY_TOKEN, BY_FEATURE):
        is_table = isinstance(module, nn.Embedding) and own == {"weight"}
        return is_table and not (module.sparse or module.scale_grad_by_freq or module.max_norm)
    return own - {"bias"} == {"weight"} and (type(module).forward is nn.Linear.forward or is_transposed(module))


def expert_count(module: nn.Module) -> int:
    """The number of experts: the first dimension of the module's stacked weight matrices, or 0 if it has none."""
    return next((len(each) for each in module.parameters(recurse=False) if each.ndim > 2), 0)


def dimensions(module: nn.Module, style: Style, divides_sequence: bool = False) -> dict[str, int | None]:
    """Map each parameter that the style makes a DTensor to its divided dimension, or to None if it is replicated."""
    if isinstance(style, ColwiseParallel | RowwiseParallel) and isinstance(module, nn.Linear | nn.Embedding):
        return {"weight": int(isinstance(style, RowwiseParallel) != isinstance(module, nn.Embedding))}
    own = [name for name, _ in module.named_parameters(recurse=False)]
    found: dict[str, int | None] = {}
    if isinstance(style, OwnWeights):
        found = dict(style.dimensions)
    elif style == EXPERTS:
        found = {key: 0 if module.get_parameter(key).shape[:1] == (expert_count(module),) else None for key in own}
    elif style in (COLWISE, GATHERING, BY_HEAD):
        found = {"weight": int(is_transposed(module)), "bias": 0}
    elif style in (ROWWISE, SPLITTING):
        found = {"weight": 1 - is_transposed(module)} | ({"bias": None} if divides_sequence else {})
    elif style in (BY_TOKEN, BY_FEATURE):
        found = {"weight": int(style == BY_FEATURE)}
    elif style == SUMMED:
        found = dict.fromkeys(own)
    return {key: dim for key, dim in found.items() if key in own}


def follow_ties(root: nn.Module, styles: Styles) -> Styles:
    """`styles`, extended to the modules that share a divided weight, such as a head that is tied to the embedding."""
    names = {module: name for name, module in root.named_modules()}
    owners: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in names:
        for key, parameter in module.named_parameters(recurse=False):
            owners[id(parameter)].append((module, key))
    styles = dict(styles)
    for tied in (each for each in owners.values() if len(each) > 1):
        ways = {module: dimensions(module, styles[module]).get(key, -1) for module, key in tied if module in styles}
        if not (dims := set(ways.values())) - {-1}:
            continue
        is_named = all(isinstance(styles[module], str) for module in ways)
        for module, key in tied:
            fitting = [
                style
                for style in ([styles[module]] if module in styles else (BY_TOKEN, BY_FEATURE, GATHERING, SPLITTING))
                if (module in styles or (is_named and _can_take(module, str(style))))
                and {dimensions(module, style).get(key, -1)} == dims
            ]
            if not fitting:
                raise PipeConfigError(
                    f"{' and '.join(f'`{names[each]}`' for each, _ in tied)} share a weight, but the plan does not "
                    "divide it alike. Make the embedding rowwise and the head colwise_gather_output, or plan neither."
                )
            styles[module] = fitting[0]
    return styles


def check_width(name: str, parameter: Tensor, dim: int | None, size: int) -> None:
    if dim is not None and parameter.shape[dim] % size:
        raise PipeConfigError(
            f"`{name}` has shape {tuple(parameter.shape)}, and tensor_parallel_size={size} does not divide "
            f"{parameter.shape[dim]}. Choose a size that does, pad the layer, or leave it out of tensor_parallel_plan."
        )


def is_on_tensor_axis(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh.mesh_dim_names in (None, ("tensor_parallel",))
