"""Matches the keys of a pretrained file to a module's weights, as `h.0.weight` to `model.transformer.h.0.weight`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from lightning_pipe.compat.internals import COMPILED
from lightning_pipe.errors import PipeConfigError

NamedShapes = Mapping[str, tuple[int, ...]]

_MOST_STRIPPED = 2  # parts of a stored name: a wrapper's attribute, and that of a base model under its head
_PEFT_WRAPPERS = {"original_module": 1, "modules_to_save": 2}  # and how many parts each adds to a name
_OLD_SPELLINGS = {"gamma": "weight", "beta": "bias"}


def listing(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def match_names(own: NamedShapes, stored: NamedShapes, prefix: str | None, source: str) -> dict[str, str]:
    """Map the module's weight names, `own`, to the keys in a pretrained file, `stored`. Raises if they do not fit.

    It strips from each side the prefix with which the most names agree. `prefix` limits the search to one submodule.
    """
    plain = {name.replace(f"{COMPILED}.", ""): name for name in own}  # as if nothing were compiled
    within = f"{prefix.rstrip('.')}.".replace(f"{COMPILED}.", "") if prefix else ""
    if not any(name.startswith(within) for name in plain):
        raise PipeConfigError(f"Got pretrained_prefix={prefix!r}, but the module's weights are {listing(list(own))}.")
    candidates = _candidates(
        {name: full for name, full in plain.items() if name.startswith(within)}, own, stored, within
    )
    scores = {
        prefixes: (
            len({*pairs.values()}),
            sum(own[name] == stored[key] for name, key in pairs.items()),
            -len(prefixes[1]),
        )
        for prefixes, pairs in candidates.items()
    }
    top = max(scores.values(), default=None)
    best = [prefixes for prefixes, score in scores.items() if score == top]
    pairs = candidates[best[0]] if best else {}
    # A few names agree by chance. A true match has most of the file, or most of the submodule.
    if not pairs or 2 * len(pairs) < min(len(stored), sum(name.startswith(best[0][0]) for name in plain)):
        raise PipeConfigError(
            f"The weights in {source} do not match the module. It has {listing(list(stored))}, and the module has "
            f"{listing([name for name in plain if name.startswith(within)])}. Check pretrained_weights and its prefix."
        )
    # A policy and its reference copy are both meant. The blocks of one list are not.
    alike = [
        other
        for other in candidates
        if {*candidates[other].values()} == {*pairs.values()} and _fits(candidates[other], own, stored)
    ]
    for other in sorted({*best, *alike}, key=lambda other: (other not in best, other)):
        is_new = pairs.keys().isdisjoint(candidates[other]) and not other[0].rstrip(".").rpartition(".")[2].isdigit()
        if is_new:
            pairs = pairs | candidates[other]
        elif other in best and not candidates[other].items() <= pairs.items():
            places = [f"`{stripped}*` as `{added}*`" for added, stripped in best]
            raise PipeConfigError(
                f"The weights in {source} fit in several ways: {listing(places)}. "
                "Name the submodule in pretrained_prefix."
            )
    for name, key in pairs.items():
        if own[name] != stored[key]:
            raise PipeConfigError(
                f"`{name}` has shape {own[name]}, but `{key}` in {source} has {stored[key]}. Build the model with the "
                "configuration of those weights, or rename the layer to leave it out."
            )
    return pairs


def _fits(pairs: Mapping[str, str], own: NamedShapes, stored: NamedShapes) -> bool:
    return all(own[name] == stored[key] for name, key in pairs.items())


def _candidates(
    own: Mapping[str, str], shapes: NamedShapes, stored: NamedShapes, within: str
) -> dict[tuple[str, str], dict[str, str]]:
    """Each way to pair a pretrained file's keys, `stored`, with the module's weights by stripping a prefix from both.

    Returns `{(module's prefix, file's prefix): {weight's name: file's key}}`. Module prefixes begin with `within`.
    """
    endings: dict[str, list[tuple[str, str, bool]]] = defaultdict(list)
    for name, full in own.items():
        for spelling in (name, *(each for each in _unwrapped(name) if each not in own)):
            for added, ending in _splits(spelling):
                if added.startswith(within):
                    endings[ending].append((added, full, spelling == name))
    candidates: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for key in stored:
        for stripped, ending in list(_splits(key.replace(f"{COMPILED}.", "")))[: _MOST_STRIPPED + 1]:
            path, dot, last = ending.rpartition(".")
            found = endings.get(ending) or endings.get(path + dot + _OLD_SPELLINGS.get(last, last), [])
            for added, full, is_exact in found if dot or not stripped else ():  # a bare `weight` says nothing
                if is_exact:
                    candidates[added, stripped][full] = key
                elif dot and shapes[full] == stored[key]:
                    candidates[added, stripped].setdefault(full, key)
    return candidates


def _unwrapped(name: str) -> Iterator[str]:
    """The names that a weight may have had before peft wrapped its layer: `q.weight` for `q.base_layer.weight`."""
    parts = name.split(".")
    if len(parts) > 2 and not parts[-2].isdigit():
        yield ".".join([*parts[:-2], parts[-1]])
    for wrapper, length in _PEFT_WRAPPERS.items():
        if wrapper in parts:
            yield ".".join(parts[: parts.index(wrapper)] + parts[parts.index(wrapper) + length :])


def _splits(name: str) -> Iterator[tuple[str, str]]:
    yield "", name
    yield from ((name[: index + 1], name[index + 1 :]) for index, character in enumerate(name) if character == ".")
