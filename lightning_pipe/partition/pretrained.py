"""Reads single tensors from safetensors files, so that each rank loads only those that it holds."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lightning_pipe.comm import Group
from lightning_pipe.compat import internals
from lightning_pipe.errors import PipeConfigError
from lightning_pipe.partition.matching import listing, match_names
from lightning_pipe.partition.remote import meta_like

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# On each submodule, so that one which `configure_model` builds anew is loaded anew.
_LOADED_FROM = "_pretrained_sources"


class _Entry(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]


class Pretrained:
    """The weights that the module has yet to load from `source`. Building it is collective over the world."""

    def __init__(self, module: nn.Module, source: str | None, prefix: str | None, world: Group) -> None:
        self.entries: dict[str, _Entry] = {}
        self._module = module
        self._files: dict[Path, Any] = {}
        self._identity = source and (str(path.resolve()) if (path := Path(source).expanduser()).exists() else source)
        if source is None:
            if prefix is not None:
                raise PipeConfigError(f"Got pretrained_prefix={prefix!r} without pretrained_weights. Give both.")
            return
        problem, lacking = None, []
        try:
            lacking = self._match(source, prefix)
        except PipeConfigError as error:
            problem = str(error)
        problems = world.all_gather_object(problem)
        for rank, problem in enumerate(problems):
            if problem is not None:
                raise PipeConfigError(problem if all(problems) else f"On rank {rank}: {problem}")
        if lacking and world.rank == 0:
            message = f"{source} lacks {len(lacking)} weights, which keep their initial values: {listing(lacking, 20)}."
            warnings.warn(message, stacklevel=2)

    def _match(self, source: str, prefix: str | None) -> list[str]:
        """Fill `entries`, and return the names of the weights that the files lack."""
        module = self._module
        saved, loaded = {}, set()
        for path, part in module.named_modules(remove_duplicate=False):
            for key, tensor in (item for holder in internals.tensor_slots(part) for item in holder.items()):
                if tensor is not None and key not in internals.unsaved_buffers(part):
                    saved[f"{path}.{key}".removeprefix(".")] = tensor
                    if self._identity in vars(part).get(_LOADED_FROM, ()):
                        loaded.add(id(tensor))
        if all(id(tensor) in loaded for tensor in saved.values()):
            return []
        stored = _read_headers(_find_files(source))
        shapes = {name: tuple(tensor.shape) for name, tensor in saved.items()}
        keys = match_names(shapes, {key: entry.shape for key, entry in stored.items()}, prefix, source)
        # A tied weight has several names, and files keep it under any of them.
        found = {id(saved[name]): stored[keys[name]] for name in reversed(saved) if name in keys}
        pending = {id(tensor) for tensor in saved.values()} - loaded
        tensors = {
            name: each for name, each in (*module.named_parameters(), *module.named_buffers()) if id(each) in pending
        }
        self.entries = {name: found[id(tensor)] for name, tensor in tensors.items() if id(tensor) in found}
        return [name for name in tensors if name not in self.entries]

    def read(self, name: str, like: Tensor, device: torch.device) -> Tensor:
        entry = self.entries[name]
        if entry.file not in self._files:
            # Pages of a mapped file would count as this process's memory.
            self._files[entry.file] = safe_open(entry.file, "pt", backend="pread")
        data = self._files[entry.file].get_tensor(entry.key)
        if like.is_contiguous():
            return data.to(device, like.dtype)
        return torch.empty_like(meta_like(like), device=device).copy_(data)

    def finish(self) -> None:
        """Call once all is loaded, so that no later run loads it over trained weights."""
        self._files.clear()
        for part in self._module.modules() if self._identity else ():
            vars(part)[_LOADED_FROM] = frozenset({*vars(part).get(_LOADED_FROM, ()), self._identity})


def _find_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_dir():
        path = _main_file(path)
    elif not path.exists():
        if not _HUB_NAME.fullmatch(source) or source.endswith((".safetensors", ".json")):
            raise PipeConfigError(f"pretrained_weights names {source}, which does not exist.")
        return _download(source)
    return [path.parent / shard for shard in _shards(path)] if path.suffix == ".json" else [path]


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


def _download(name: str) -> list[Path]:
    missing = f"pretrained_weights names {name}, which is no file or folder"
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise PipeConfigError(f"{missing}. If it is a Hugging Face model, install huggingface_hub.") from None
    try:
        try:
            return [Path(hf_hub_download(name, _SINGLE))]
        except EntryNotFoundError:
            return [Path(hf_hub_download(name, shard)) for shard in _shards(Path(hf_hub_download(name, _INDEX)))]
    except Exception as error:  # the client's errors have no common base
        raise PipeConfigError(f"{missing}, and the Hugging Face hub gave no safetensors for it: {error}") from error


def _read_headers(files: list[Path]) -> Mapping[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for file in files:
        try:
            with safe_open(file, "pt", backend="pread") as opened:
                keys = opened.keys()
                entries |= {key: _Entry(file, key, tuple(opened.get_slice(key).get_shape())) for key in keys}
        except (OSError, SafetensorError) as error:
            raise PipeConfigError(f"The pretrained weights in {file} cannot be read as safetensors: {error}") from error
    return entries
