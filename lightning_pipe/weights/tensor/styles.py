"""Which style each submodule gets, and along which dimension that divides its weights."""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping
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
STYLES = (COLWISE, ROWWISE, GATHERING, SPLITTING, BY_TOKEN, BY_FEATURE, SUMMED, REPLICATED)
_FOR_EMBEDDINGS = {COLWISE: BY_FEATURE, ROWWISE: BY_TOKEN}

Style = str | ParallelStyle
Styles = dict[nn.Module, Style]


def given_styles(root: nn.Module, plan: Mapping[str, Any]) -> Styles:
    """A pattern matches the end of a name. Of several, the last counts."""
    styles: Styles = {}
    for pattern, style in plan.items():
        found = list(_matching(root, pattern, anchored=False))
        if not found:
            depth = pattern.count(".") + 1
            ends = {".".join("*" if each.isdigit() else each for each in path[-depth:]) for path, _ in _paths(root)}
            nearest = difflib.get_close_matches(pattern, sorted(ends), n=1, cutoff=0)
            hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
            raise PipeConfigError(
                f"tensor_parallel_plan has `{pattern}`, which matches no submodule of {type(root).__name__}.{hint}"
            )
        styles |= {module: _checked(name, module, style) for name, module in found}
    return styles


def shipped_styles(root: nn.Module, size: int, prefix: str = "") -> Styles:
    """From the `tp_plan` of the outermost modules that have one, as Hugging Face models do."""
    plan = getattr(root, "tp_plan", None)
    styles: Styles = {}
    if not plan or not isinstance(plan, Mapping):
        for name, child in root.named_children():
            styles |= shipped_styles(child, size, f"{prefix}{name}.")
        return styles
    for pattern, style in plan.items():
        styles |= {module: _checked(prefix + name, module, style) for name, module in _matching(root, pattern, True)}
    # Nobody chose the vocabulary to suit the tensor size, so an odd one stays whole.
    tables = [module for module, style in styles.items() if style == BY_TOKEN]
    odd = {len(table.weight) for table in tables if len(table.weight) % size}  # type: ignore[arg-type]
    return {
        module: style
        for module, style in styles.items()
        if style not in (BY_TOKEN, GATHERING) or len(module.weight) not in odd  # type: ignore[arg-type]
    }


def _paths(root: nn.Module) -> Iterator[tuple[list[str], nn.Module]]:
    for name, module in root.named_modules(remove_duplicate=False):
        if name and COMPILED not in dict(module.named_children()):  # as if nothing were compiled
            yield [part for part in name.split(".") if part != COMPILED], module


def _matching(root: nn.Module, pattern: str, anchored: bool) -> Iterator[tuple[str, nn.Module]]:
    parts = pattern.split(".")
    for path, module in _paths(root):
        fits = len(path) == len(parts) if anchored else len(path) >= len(parts)
        if fits and all(map(fnmatchcase, path[-len(parts) :], parts)):
            yield ".".join(path), module


def _checked(name: str, module: nn.Module, style: Any) -> Style:
    if isinstance(style, ParallelStyle):
        return style
    if style not in STYLES:
        nearest = difflib.get_close_matches(str(style), STYLES, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise PipeConfigError(
            f"The tensor-parallel plan gives `{name}` the style {style!r}.{hint} Give a tensor_parallel_plan with "
            f"styles from {', '.join(STYLES)}, or ParallelStyle objects."
        )
    if isinstance(module, nn.Embedding):
        style = _FOR_EMBEDDINGS.get(style, style)
    if style not in (SUMMED, REPLICATED) and not _can_take(module, style):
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


def dimensions(module: nn.Module, style: Style, divides_sequence: bool = False) -> dict[str, int | None]:
    """For each weight that becomes a DTensor, the dimension that is divided, or None."""
    if isinstance(style, ColwiseParallel | RowwiseParallel) and isinstance(module, nn.Linear | nn.Embedding):
        return {"weight": int(isinstance(style, RowwiseParallel) != isinstance(module, nn.Embedding))}
    own = [name for name, _ in module.named_parameters(recurse=False)]
    found: dict[str, int | None] = {}
    if style in (COLWISE, GATHERING):
        found = {"weight": int(is_transposed(module)), "bias": 0}
    elif style in (ROWWISE, SPLITTING):
        found = {"weight": 1 - is_transposed(module)} | ({"bias": None} if divides_sequence else {})
    elif style in (BY_TOKEN, BY_FEATURE):
        found = {"weight": int(style == BY_FEATURE)}
    elif style == SUMMED:
        found = dict.fromkeys(own)
    return {key: dim for key, dim in found.items() if key in own}


def follow_ties(root: nn.Module, styles: Styles) -> Styles:
    """A weight is divided in one way, so a head that is tied to a divided embedding is divided too."""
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
