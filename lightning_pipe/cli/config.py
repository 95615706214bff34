"""Reads the parts of a LightningCLI config that decide the plan, without building its Trainer."""

import difflib
import inspect
import pkgutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning

from lightning_pipe import limits
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.options import Options, count_or_auto, one_of
from lightning_pipe.strategy import PipeStrategy

_SECTIONS = ("model", "data", "trainer", "seed_everything", "optimizer", "lr_scheduler", "ckpt_path", "weights_only")


@dataclass(frozen=True)
class Config:
    sections: dict[str, Any]
    model_class: str | None
    data_class: str | None

    @property
    def trainer(self) -> dict[str, Any]:
        return self.sections["trainer"]

    def options(self) -> Options:
        return self.strategy()._options

    def strategy(self, without: Collection[str] = (), **settings: Any) -> PipeStrategy:
        """With some settings left out or replaced. A config for another strategy gets the defaults."""
        given = self.trainer.get("strategy") or "auto"
        path = given.get("class_path") if isinstance(given, dict) else given
        if not isinstance(path, str):
            raise PipeConfigError(f"Got trainer.strategy={given!r}. Give `pipe`, or a class_path with init_args.")
        if path == PipeStrategy.__name__ or ("." in path and issubclass(_find("trainer.strategy", path), PipeStrategy)):
            given = given if isinstance(given, dict) else {"class_path": path}
            if isinstance(arguments := given.get("init_args") or {}, dict):
                arguments = {key: value for key, value in arguments.items() if key not in without} | settings
            return _build("trainer.strategy", PipeStrategy, given | {"init_args": arguments}, None)
        if path not in ("pipe", "auto"):
            _note(f"trainer.strategy is {path}, so the plan is that of `pipe` with its defaults.")
        return PipeStrategy(**settings)

    def processes(self) -> int:
        if (per_node := self.devices()) is None:
            raise PipeConfigError("trainer.devices is left to the machine that trains. Set it, or give --ranks.")
        return per_node * self.nodes()

    def devices(self) -> int | None:
        """On each node. None stands for all that it has."""
        devices = self.trainer.get("devices", "auto")
        if isinstance(devices, str) and "," in devices:
            devices = [index for index in devices.split(",") if index.strip()]
        devices = len(devices) if isinstance(devices, list) else _whole(devices)
        return None if devices in (-1, None) else count_or_auto("trainer.devices", devices, limits.DEVICES)

    def nodes(self) -> int:
        return count_or_auto("trainer.num_nodes", _whole(self.trainer.get("num_nodes", 1)), limits.NODES) or 1

    def device(self, accelerator: str | None) -> torch.device:
        """The kind of device that the job trains on, which this machine need not have."""
        given = accelerator or self.trainer.get("accelerator") or "auto"
        name = one_of("trainer.accelerator", given, ("auto", "cpu", "gpu", "cuda"))
        return torch.device("cpu" if name == "cpu" or (name == "auto" and not torch.cuda.is_available()) else "cuda")

    def lengths(self) -> dict[str, Any]:
        """How long the run is, by which a module may size its learning-rate schedule."""
        given = {key: _whole(self.trainer[key]) for key in ("max_epochs", "max_steps") if self.trainer.get(key)}
        for key, value in given.items():
            if not isinstance(value, int):
                raise PipeConfigError(f"Got trainer.{key}={value!r}. Give a whole number.")
        return {key: value for key, value in given.items() if value} or {"max_epochs": 1}

    def seed(self) -> int | None:
        given = _whole(self.sections.get("seed_everything"))
        if given is not None and not isinstance(given, int):
            raise PipeConfigError(f"Got seed_everything={given!r}. Give a whole number, true or false.")
        return None if isinstance(given, bool) else given

    def model(self) -> LightningModule:
        return _build("model", LightningModule, self.sections.get("model"), self.model_class)

    def data(self) -> LightningDataModule | None:
        if not self.sections.get("data") and self.data_class is None:
            return None
        return _build("data", LightningDataModule, self.sections.get("data"), self.data_class)

    def callbacks(self) -> list[Callback]:
        """Only those that freeze weights, which changes the costs. Others may write files or need a real logger."""
        given = self.trainer.get("callbacks") or []
        kept = []
        for each in given if isinstance(given, list) else [given]:
            path = str(each.get("class_path") if isinstance(each, dict) else each)
            # A bare name is one of Lightning's, or one that only the script knows.
            is_bare = "." not in path
            if path == "BackboneFinetuning" or (
                not is_bare and issubclass(_find("trainer.callbacks", path), BaseFinetuning)
            ):
                kept.append(_build("trainer.callbacks", Callback, each, None))
        return kept


def read_config(paths: Sequence[str], model_class: str | None, data_class: str | None) -> Config:
    sections: dict[str, Any] = {}
    for path in map(Path, paths):
        found = _read(path)
        if isinstance(found.get("fit"), dict):
            found = _nested(found["fit"])
        for name in ("model", "data", "trainer"):
            if isinstance(part := found.get(name), str) and part.endswith((".yaml", ".yml", ".json")):
                found[name] = _read(path.parent / part)
        _merge(sections, found)
    for key in sections:
        if key not in _SECTIONS:
            if hint := _hint(key, _SECTIONS, 0.8):
                raise PipeConfigError(f"The config has the unknown key `{key}`.{hint}")
            _note(f"`{key}` is no standard section of a config, and is ignored.")
    trainer = sections["trainer"] = sections.get("trainer") or {}
    if not isinstance(trainer, dict):
        raise PipeConfigError(f"Got trainer={trainer!r}. Give the Trainer's arguments as `key: value` lines.")
    known = inspect.signature(Trainer).parameters
    for key in trainer:
        if key.removesuffix("+") not in known:
            raise PipeConfigError(f"The config has the unknown key `trainer.{key}`.{_hint(key, known, 0.6)}")
    return Config(sections, model_class, data_class)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise PipeConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PipeConfigError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise PipeConfigError(f"{path} is not YAML in UTF-8: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise PipeConfigError(f"{path} is no LightningCLI config: it has no keys such as `model:` and `trainer:`.")
    return _nested(content)


def _nested(content: dict[Any, Any]) -> dict[str, Any]:
    """Spell out keys such as `trainer.devices`."""
    result: dict[str, Any] = {}
    for key, value in content.items():
        first, _, rest = str(key).partition(".")
        value = {rest: value} if rest else value
        is_section = first in ("trainer", "strategy") or bool(rest)
        _merge(result, {first: _nested(value) if is_section and isinstance(value, dict) else value})
    return result


def _merge(target: dict[str, Any], update: dict[str, Any]) -> None:
    for key, value in update.items():
        old = target.get(key)
        are_mappings = isinstance(old, dict) and isinstance(value, dict)
        if are_mappings and value.get("class_path", target[key].get("class_path")) == target[key].get("class_path"):
            _merge(target[key], value)
        else:
            target[key] = value


def _build(key: str, base: type, given: Any, fixed_class: str | None) -> Any:
    """As LightningCLI would: by class_path and init_args, or from the arguments of a class that the script fixes."""
    given = {"class_path": given} if isinstance(given, str) else {} if given is None else given
    if not isinstance(given, dict):
        raise PipeConfigError(f"Got {key}={given!r}. Give a class_path with init_args.")
    if "class_path" not in given:
        if fixed_class is None:
            raise PipeConfigError(f"The config has no {key}.class_path. Add it, or name the class with --{key}.")
        given = {"class_path": fixed_class, "init_args": given}
    elif fixed_class is not None:
        _find(f"--{key}", fixed_class)  # once it is imported, its subclasses may go by their bare names
    path = str(given["class_path"])
    if "." in path and not issubclass(_find(key, path), base):
        raise PipeConfigError(f"{key}: {path} is no subclass of {base.__name__}.")
    name = key.rpartition(".")[2]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(base, name, required=True, fail_untyped=False)
    with blamed_on(f"Cannot build `{key}`"), importing_from_here():
        return parser.instantiate(parser.parse_object({name: given}))[name]


def _find(key: str, path: str) -> type:
    with blamed_on(f"{key}: cannot import {path}"), importing_from_here():
        found = pkgutil.resolve_name(path)
    if not isinstance(found, type):
        raise PipeConfigError(f"{key}: {path} is no class. Give a module and a class, such as train.Net.")
    return found


@contextmanager
def importing_from_here() -> Iterator[None]:
    """Unlike `python train.py`, a console command does not look for modules beside the user's files."""
    here = str(Path.cwd())
    sys.path.insert(0, here)
    try:
        yield
    finally:
        sys.path.remove(here)


@contextmanager
def blamed_on(context: str) -> Iterator[None]:
    """Turn whatever the user's code raises into a one-line error."""
    try:
        yield
    except PipeError:
        raise
    except SystemExit as error:
        raise PipeConfigError(f"{context}: it exits. Guard the script with `if __name__ == '__main__':`.") from error
    except Exception as error:
        raise PipeConfigError(f"{context}: {type(error).__name__}: {one_line(error)}") from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().removeprefix("-").isdecimal() else value


def _hint(key: str, known: Collection[str], cutoff: float) -> str:
    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=cutoff)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def _note(text: str) -> None:
    print(f"lightning-pipe: note: {text}", file=sys.stderr)
