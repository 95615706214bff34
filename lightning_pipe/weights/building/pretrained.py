"""Loads `pretrained_weights` from safetensors files one tensor at a time, so that a rank reads only what it holds."""

import json
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lightning_pipe.comm import Group
from lightning_pipe.compat import internals
from lightning_pipe.compat.building import LOADED_FLAG
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.building.deferred import UnbuiltTensor, made_by, memory_of, value_of
from lightning_pipe.weights.building.matching import listing, match_names
from lightning_pipe.weights.digests import checksum
from lightning_pipe.weights.remote import Remote, meta_like
from lightning_pipe.weights.structure import tensor_entries

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# On each submodule, so that one which `configure_model` builds anew is loaded anew.
_LOADED_FROM = "_pretrained_sources"


class _OnHub(NamedTuple):
    """A file of a model on the Hugging Face hub. Only the ranks that read a tensor from it download it."""

    model: str
    commit: str
    name: str


class _Stored(NamedTuple):
    """Where a pretrained tensor is stored: its safetensors file, its key there, and its shape."""

    file: Path | _OnHub
    key: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Later:
    """Reads a pretrained tensor when a deferred weight is replayed. An equal `repr` on two ranks means equal data."""

    entry: _Stored
    load: Callable[[_Stored], Tensor] = field(repr=False)

    def __call__(self, dtype: torch.dtype) -> Tensor:
        return self.load(self.entry).to(dtype)


class Pretrained:
    """The loader of `pretrained_weights`. `entries` says where the files have each weight that is not loaded yet.

    Building it is collective over the world.
    """

    def __init__(self, module: nn.Module, source: str | None, prefix: str | None, world: Group) -> None:
        self.entries: dict[str, _Stored] = {}
        self._module = module
        self._files: dict[Path | _OnHub, Any] = {}
        self._identity = _identity(source)
        if source is None:
            if prefix is not None:
                raise PipeConfigError(f"Got pretrained_prefix={prefix!r} without pretrained_weights. Give both.")
            return
        saved, loaded = self._saved_tensors()
        is_due = any(id(tensor) not in loaded for tensor in saved.values())
        on_hub = world.together(
            lambda: None,
            lambda _: _ask_hub(source) if is_due and _is_hub_name(source) else None,
            what="the list of pretrained weights",
        )
        lacking = world.together(
            lambda: self._match(saved, loaded, on_hub or _stored_in(source), source, prefix) if is_due else [],
            itemgetter(0),
            what="the pretrained weights",
        )
        if lacking and world.rank == 0:
            message = f"{source} lacks {len(lacking)} weights, which keep their initial values: {listing(lacking, 20)}."
            warnings.warn(message, stacklevel=2)

    @classmethod
    def done(cls, module: nn.Module, source: str | None, world: Group) -> "Pretrained":
        """A loader that loads nothing, and only marks the module as loaded from `source`.

        It serves for layers that a hook has added, which a later run must not overwrite with pretrained weights.
        """
        empty = cls(module, None, None, world)
        empty._identity = _identity(source)
        return empty

    def _saved_tensors(self) -> tuple[dict[str, Tensor], set[int]]:
        """The module's parameters and persistent buffers by name, and the ids of those that an earlier run loaded."""
        module = self._module
        saved, loaded = {}, set()
        for path, part in module.named_modules(remove_duplicate=False):
            for _, key, tensor in tensor_entries([part]):
                if key not in internals.unsaved_buffers(part):
                    saved[f"{path}.{key}".removeprefix(".")] = tensor
                    if self._identity in vars(part).get(_LOADED_FROM, ()):
                        loaded.add(id(tensor))
        return saved, loaded

    def _match(
        self, saved: dict[str, Tensor], loaded: set[int], stored: Mapping[str, _Stored], source: str, prefix: str | None
    ) -> list[str]:
        """Fill `entries` with where the files have each weight still to be loaded. Returns the names that they lack.

        `saved` is the module's tensors, `loaded` the ids of those loaded earlier, and `stored` the files' tensors.
        """
        module = self._module
        shapes = {name: tuple(tensor.shape) for name, tensor in saved.items()}
        keys = match_names(shapes, {key: entry.shape for key, entry in stored.items()}, prefix, source)
        # A tied weight has several names, and files keep it under any of them.
        found = {id(saved[name]): stored[keys[name]] for name in reversed(saved) if name in keys}
        pending = {id(tensor) for tensor in saved.values()} - loaded
        tensors = {
            name: each for name, each in (*module.named_parameters(), *module.named_buffers()) if id(each) in pending
        }
        self.entries = {name: found[id(tensor)] for name, tensor in tensors.items() if id(tensor) in found}
        lacking = {name: tensor for name, tensor in tensors.items() if name not in self.entries}
        _refuse_frozen({name: each for name, each in lacking.items() if name.startswith(prefix or "")}, source)
        return list(lacking)

    def _load(self, entry: _Stored) -> Tensor:
        if entry.file not in self._files:
            # Pages of a mapped file would count as this process's memory.
            self._files[entry.file] = safe_open(_fetched(entry.file), "pt", backend="pread")
        return self._files[entry.file].get_tensor(entry.key)

    def read_later(self, name: str, dtype: torch.dtype) -> Tensor:
        """A deferred weight that reads the pretrained tensor `name` when replayed. The loader then skips `name`."""
        entry = self.entries.pop(name)
        return made_by(_Later(entry, self._load), (dtype,), entry.shape, dtype)

    def read(self, name: str, like: Tensor, device: torch.device) -> Tensor:
        data = self._load(self.entries[name])
        if like.is_contiguous():
            return data.to(device, like.dtype)
        return torch.empty_like(meta_like(like), device=device).copy_(data)

    def finish(self) -> None:
        """Close the pretrained files and mark the module as loaded, so that no later run overwrites trained weights."""
        self._files.clear()
        for part in self._module.modules() if self._identity else ():
            vars(part)[_LOADED_FROM] = frozenset({*vars(part).get(_LOADED_FROM, ()), self._identity})


def _refuse_frozen(lacking: Mapping[str, Tensor], source: str) -> None:
    """Raise if the pretrained files lack a frozen weight, which would stay random for good.

    A frozen copy of a trainable weight, as peft or a moving average keeps one, is allowed.
    """
    weights = {name: each for name, each in lacking.items() if isinstance(each, nn.Parameter)}
    frozen = {name: each for name, each in weights.items() if not each.requires_grad and _may_be_random(each)}
    shapes = {each.shape for each in frozen.values()}
    trained = {_values(each) for each in weights.values() if each.requires_grad and each.shape in shapes}
    if names := [name for name, each in frozen.items() if not trained or _values(each) not in trained]:
        raise PipeConfigError(
            f"{source} lacks {listing(names)}, which would stay random, being frozen. Check that the model is built as "
            "the one that was saved. If they have their values from elsewhere, name the submodule that the file is for "
            "in pretrained_prefix, or freeze them in configure_optimizers."
        )


def _values(tensor: Tensor) -> int | None:
    return None if tensor.is_meta else checksum(value_of(tensor))


def _may_be_random(weight: Tensor) -> bool:
    if isinstance(weight, UnbuiltTensor) and (memory := memory_of(weight)).data is None:
        return memory.last is None or memory.last.is_random
    if weight.is_meta:
        return not isinstance(weight, Remote)
    return not vars(weight).get(LOADED_FLAG) and bool((weight != weight.flatten()[:1]).any())


def _identity(source: str | None) -> str | None:
    return source and (str(path.resolve()) if (path := Path(source).expanduser()).exists() else source)


def _is_hub_name(source: str) -> bool:
    is_name = bool(_HUB_NAME.fullmatch(source)) and not source.endswith((".safetensors", ".json"))
    return is_name and not Path(source).exists()


def _stored_in(source: str) -> Mapping[str, _Stored]:
    if _is_hub_name(source):
        return _ask_hub(source)
    path = Path(source).expanduser()
    if path.is_dir():
        path = _main_file(path)
    elif not path.exists():
        raise PipeConfigError(f"pretrained_weights names {source}, which does not exist.")
    return _read_headers([path.parent / shard for shard in _shards(path)] if path.suffix == ".json" else [path])


def _main_file(folder: Path) -> Path:
    for pattern in (_SINGLE, _INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = listing([each.name for each in found])
            raise PipeConfigError(
                f"{folder} has {names}. Set pretrained_weights to one file, or to an index of shards."
            )
    raise PipeConfigError(f"pretrained_weights names the folder {folder}, which has no .safetensors file.")


def _shards(index: Path) -> list[str]:
    try:
        return sorted({os.fspath(shard) for shard in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise PipeConfigError(f"{index} is no index of safetensors shards with a `weight_map`: {error!r}") from error


def _ask_hub(name: str) -> Mapping[str, _Stored]:
    """List the file and shape of each tensor of the model `name` on the Hugging Face hub.

    A model in one file is downloaded. Of one in several shards, only the index and the headers are.
    """
    missing = f"pretrained_weights names {name}, which is no file or folder"
    try:
        from huggingface_hub import hf_hub_download, parse_safetensors_file_metadata, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise PipeConfigError(f"{missing}. If it is a Hugging Face model, install huggingface_hub.") from None
    entries: dict[str, _Stored] = {}
    try:
        try:
            main, shards = Path(hf_hub_download(name, _SINGLE)), [_SINGLE]
        except EntryNotFoundError:
            shards = _shards(main := Path(hf_hub_download(name, _INDEX)))
        commit = main.parent.name  # all ranks take this one, also if the model changes meanwhile
        for shard in shards:
            if isinstance(cached := try_to_load_from_cache(name, shard, revision=commit), str):
                shapes = {key: entry.shape for key, entry in _read_headers([Path(cached)]).items()}
            else:
                tensors = parse_safetensors_file_metadata(name, shard, revision=commit).tensors
                shapes = {key: tuple(info.shape) for key, info in tensors.items()}
            entries |= {key: _Stored(_OnHub(name, commit, shard), key, shape) for key, shape in shapes.items()}
    except Exception as error:  # the client's errors have no common base
        raise PipeConfigError(f"{missing}, and the Hugging Face hub gave no safetensors for it: {error}") from error
    return entries


def _fetched(file: Path | _OnHub) -> Path:
    if isinstance(file, Path):
        return file
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(file.model, file.name, revision=file.commit))
    except Exception as error:
        raise PipeConfigError(f"Cannot download {file.name} of {file.model} for pretrained_weights: {error}") from error


def _read_headers(files: list[Path]) -> Mapping[str, _Stored]:
    entries: dict[str, _Stored] = {}
    for file in files:
        try:
            with safe_open(file, "pt", backend="pread") as opened:
                keys = opened.keys()
                entries |= {key: _Stored(file, key, tuple(opened.get_slice(key).get_shape())) for key in keys}
        except (OSError, SafetensorError) as error:
            raise PipeConfigError(f"The pretrained weights in {file} cannot be read as safetensors: {error}") from error
    return entries
