"""Pairs the names in a weights file with a module's own, which differ by the attributes that wrap the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from lightning_pipe.compat.internals import COMPILED
from lightning_pipe.errors import PipeConfigError

NamedShapes = Mapping[str, tuple[int, ...]]

_MOST_STRIPPED = 2  # parts of a stored name: a wrapper's attribute, and that of a base model under its head
_OLD_SPELLINGS = {"gamma": "weight", "beta": "bias"}


def listing(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def match_names(own: NamedShapes, stored: NamedShapes, prefix: str | None, source: str) -> dict[str, str]:
    """The stored name of each weight that has one, under the pair of prefixes that explains the most names."""
    plain = {name.replace(f"{COMPILED}.", ""): name for name in own}  # as if nothing were compiled
    within = f"{prefix.rstrip('.')}.".replace(f"{COMPILED}.", "") if prefix else ""
    if not any(name.startswith(within) for name in plain):
        raise PipeConfigError(f"Got pretrained_prefix={prefix!r}, but the module's weights are {listing(list(own))}.")
    candidates = _candidates({name: full for name, full in plain.items() if name.startswith(within)}, stored, within)
    scores = {
        prefixes: (len(pairs), sum(own[name] == stored[key] for name, key in pairs.items()), -len(prefixes[1]))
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
    if any(candidates[other] != pairs for other in best):
        places = [f"`{stripped}*` as `{added}*`" for added, stripped in best]
        raise PipeConfigError(
            f"The weights in {source} fit in several ways: {listing(places)}. Name the submodule in pretrained_prefix."
        )
    for name, key in pairs.items():
        if own[name] != stored[key]:
            raise PipeConfigError(
                f"`{name}` has shape {own[name]}, but `{key}` in {source} has {stored[key]}. Build the model with the "
                "configuration of those weights, or rename the layer to leave it out."
            )
    return pairs


def _candidates(own: Mapping[str, str], stored: NamedShapes, within: str) -> dict[tuple[str, str], dict[str, str]]:
    """For each prefix of the module's and prefix of the file's, the names that agree after them."""
    endings: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, full in own.items():
        for added, ending in _splits(name):
            if added.startswith(within):
                endings[ending].append((added, full))
    candidates: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for key in stored:
        for stripped, ending in list(_splits(key.replace(f"{COMPILED}.", "")))[: _MOST_STRIPPED + 1]:
            path, dot, last = ending.rpartition(".")
            if dot or not stripped:  # a bare `weight` says nothing
                for added, full in endings.get(ending) or endings.get(path + dot + _OLD_SPELLINGS.get(last, last), []):
                    candidates[added, stripped][full] = key
    return candidates


def _splits(name: str) -> Iterator[tuple[str, str]]:
    yield "", name
    yield from ((name[: index + 1], name[index + 1 :]) for index, character in enumerate(name) if character == ".")
