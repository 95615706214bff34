"""Reads a config with LightningCLI's own parser, and builds only the parts that decide the plan."""

import difflib
import pkgutil
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace
from torch.optim import Optimizer
from typing_extensions import override

from lightning_pipe import limits
from lightning_pipe.compat.lightning import (
    DEFAULT_NAMESPACE,
    BaseFinetuning,
    Callback,
    DummyLogger,
    LightningDataModule,
    LightningModule,
    StrategyRegistry,
    Trainer,
    counterpart,
    every,
    namespace_of,
)
from lightning_pipe.compat.lightning_cli import LightningArgumentParser, LightningCLI
from lightning_pipe.errors import PipeConfigError, PipeError
from lightning_pipe.options import Options, count, count_or_auto, one_of
from lightning_pipe.strategy import PipeStrategy

T = TypeVar("T")
_SECTIONS = ("model", "data", "trainer", "seed_everything", "optimizer", "lr_scheduler", "ckpt_path", "weights_only")
_BASES = {"model": LightningModule, "data": LightningDataModule}
_REMEDIES = {  # by what the parser's error says
    "import path string: pipe": " A name takes no options: write `class_path: lightning_pipe.PipeStrategy`.",
    r"""['"](fit\.)?(model|data)['"]""": " A class that the script fixes is named with --model or --data.",
}


@dataclass(frozen=True)
class Config:
    """A parsed LightningCLI config, which builds its model, data and strategy on demand."""

    parsed: Namespace
    seed: int | None
    namespace: str  # of Lightning, which the module decides

    def in_namespace(self, kind: type[T]) -> type[T]:
        """The version of a class for the Lightning package that the module uses, such as `pytorch_lightning`."""
        return counterpart(kind, self.namespace)

    @property
    def trainer(self) -> Namespace:
        if not isinstance(given := self.parsed["trainer"], Namespace):
            raise PipeConfigError(f"Got trainer={given!r}. Give the Trainer's arguments as `key: value` lines.")
        return given

    def options(self) -> Options:
        return self.strategy()._options

    def strategy(self, without: Collection[str] = (), **settings: Any) -> PipeStrategy:
        """Build the config's PipeStrategy, leaving out the arguments in `without` and overriding `settings`.

        If the config names another strategy, such as "ddp", the result has the default arguments.
        """
        given = self.trainer["strategy"]
        if not isinstance(given, Namespace):
            name = one_of("trainer.strategy", given, ["auto", *StrategyRegistry])
        elif (name := given["class_path"]) == self.strategy_path():
            given = given.clone()
            for key in without:
                given.pop(f"init_args.{key}", None)
            return _build("strategy", self.in_namespace(PipeStrategy), given.update(Namespace(**settings), "init_args"))
        if name not in ("pipe", "auto"):
            _note(f"trainer.strategy is {name}, so the plan is that of `pipe` with its defaults.")
        return self.in_namespace(PipeStrategy)(**settings)

    def strategy_path(self) -> str | None:
        """The config's `class_path` for the strategy, if that is PipeStrategy or a subclass. Otherwise None."""
        path = given["class_path"] if isinstance(given := self.trainer["strategy"], Namespace) else None
        return path if path and issubclass(_find("trainer.strategy", path), PipeStrategy) else None

    def processes(self) -> int:
        if (per_node := self.devices()) is None:
            raise PipeConfigError("trainer.devices is left to the machine that trains. Set it, or give --ranks.")
        return per_node * self.nodes()

    def devices(self) -> int | None:
        """The config's number of devices on each node, or None if it asks for all of them with -1 or "auto"."""
        devices = self.trainer["devices"]
        if isinstance(devices, str) and "," in devices:
            devices = [index for index in devices.split(",") if index.strip()]
        devices = len(devices) if isinstance(devices, list) else devices
        return None if devices in (-1, "-1") else count_or_auto("trainer.devices", devices, limits.DEVICES)

    def nodes(self) -> int:
        return count("trainer.num_nodes", self.trainer["num_nodes"], limits.NODES)

    def device(self, accelerator: str | None) -> torch.device:
        """The kind of device, CPU or CUDA, that the job trains on. `accelerator`, if given, overrides the config's.

        This machine need not have such a device.
        """
        name = one_of("trainer.accelerator", accelerator or self.trainer["accelerator"], ("auto", "cpu", "gpu", "cuda"))
        return torch.device("cpu" if name == "cpu" or (name == "auto" and not torch.cuda.is_available()) else "cuda")

    def lengths(self) -> dict[str, Any]:
        """The config's `max_epochs` and `max_steps`, by which a module may size its learning-rate schedule."""
        epochs, steps = self.trainer["max_epochs"], self.trainer["max_steps"] or -1
        return {"max_epochs": epochs or (1 if steps == -1 else None), "max_steps": steps}

    def model(self) -> LightningModule:
        return _build("model", self.in_namespace(LightningModule), self.parsed["model"])

    def data(self) -> LightningDataModule | None:
        return (
            _build("data", self.in_namespace(LightningDataModule), self.parsed["data"])
            if self.parsed.get("data")
            else None
        )

    def optimizer(self, module: LightningModule) -> Optimizer:
        """Build the optimizer of the config's `optimizer:` section, as LightningCLI would, or else plain SGD."""
        given = self.parsed.get("optimizer") or Namespace(class_path="torch.optim.SGD")
        return _find("optimizer", given["class_path"])(module.parameters(), **given.as_dict().get("init_args", {}))

    def callbacks(self) -> list[Callback]:
        """Build only the config's `BaseFinetuning` callbacks, since freezing weights changes a step's costs.

        Other callbacks are skipped: they may write files or need a real logger.
        """
        given = self.trainer["callbacks"] or []
        return [
            _build("callback", self.in_namespace(Callback), each)
            for each in (given if isinstance(given, list) else [given])
            if issubclass(_find("trainer.callbacks", each["class_path"]), every(BaseFinetuning))
        ]

    def quiet_trainer(self, *callbacks: Callback, **arguments: Any) -> Trainer:
        """Build a Trainer for a command's own short fit, which does not validate, log, print or save checkpoints."""
        with blamed_on("trainer"):
            return self.in_namespace(Trainer)(
                callbacks=[*self.callbacks(), *callbacks], logger=self.in_namespace(DummyLogger)(), limit_val_batches=0,
                num_sanity_val_steps=0, enable_checkpointing=False, enable_progress_bar=False,
                enable_model_summary=False, **arguments,
            )  # fmt: skip


class _Parsed(BaseException):
    """The exception that carries the parsed config out of LightningCLI, before that builds anything."""

    def __init__(self, config: Config) -> None:
        self.config = config


class _Reader(LightningCLI):
    """A LightningCLI that only parses the config: it raises `_Parsed` before it would instantiate any class."""

    def __init__(self, arguments: list[str], classes: dict[str, str], own_sections: Collection[str]) -> None:
        self._arguments, self._classes, self._own_sections = arguments, classes, own_sections
        raising = {"exit_on_error": False}
        super().__init__(
            seed_everything_default=False,
            parser_kwargs=raising | {name: dict(raising) for name in self.subcommands()},
            load_from_checkpoint_support=False,
        )

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # With a default class, a section may hold just the arguments, as it does for a class that the script fixes.
        parser.set_defaults({key: {"class_path": path} for key, path in self._classes.items()})
        for key in self._own_sections:
            parser.add_argument(f"--{key}", type=Any)

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._arguments)
        seed, self.config["fit.seed_everything"] = self.config["fit.seed_everything"], False  # reading seeds nothing
        self._seed = None if isinstance(seed, bool) else seed

    @override
    def before_instantiate_classes(self) -> None:
        raise _Parsed(Config(self.config["fit"], self._seed, namespace_of(self)))


def read_config(paths: Sequence[str], model_class: str | None, data_class: str | None, **trainer: Any) -> Config:
    """Parse config files as `script.py fit --config PATH` would.

    Keyword arguments that are not None, such as `devices=2`, override the files' `trainer:` section.
    """
    classes = {key: path for key, path in (("model", model_class), ("data", data_class)) if path}
    named = [_find(f"--{key}", class_path, _BASES[key]) for key, class_path in classes.items()]
    before: list[str] = []
    after: list[str] = []
    own_sections: set[str] = set()
    for path in map(Path, paths):
        content = _read(path)
        is_for_subcommands = any(key.partition(".")[0] in LightningCLI.subcommands() for key in content)
        if is_for_subcommands and after:
            raise PipeConfigError(f"{path} has a `fit:` section, so give it before the files that have none.")
        # A pipe can be read only once.
        (before if is_for_subcommands else after).append(f"--config={path if path.is_file() else yaml.dump(content)}")
        sections = content.get("fit") if is_for_subcommands else content
        sections = sections if isinstance(sections, dict) else {}
        named += _classes_in(sections)
        own_sections |= _own_sections(sections)
    namespace = namespace_of(named[0]) if named else DEFAULT_NAMESPACE
    counterpart(PipeStrategy, namespace)  # once it exists, it may go by its bare name
    after += [f"--trainer.{key}={value}" for key, value in trainer.items() if value is not None]
    with blamed_on("Cannot read the config"), importing_from_here():
        try:
            counterpart(_Reader, namespace)([*before, "fit", *after], classes, sorted(own_sections))
        except _Parsed as parsed:
            return parsed.config
        except ArgumentError as error:
            cause = one_line(error).rstrip(".")
            remedy = "".join(text for pattern, text in _REMEDIES.items() if re.search(pattern, cause))
            raise PipeConfigError(f"LightningCLI refuses the config: {cause}.{remedy}") from error
    raise AssertionError("LightningCLI did not call before_instantiate_classes")


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8") as stream:
            content = yaml.safe_load(stream)
    except OSError as error:
        raise PipeConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise PipeConfigError(f"{path} is not valid YAML in UTF-8: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise PipeConfigError(f"{path} is no LightningCLI config: it has no keys such as `model:` and `trainer:`.")
    return {str(key): value for key, value in content.items()}


def _classes_in(sections: dict[str, Any]) -> Iterator[type]:
    """Import and yield the model and data classes that a config file names by their full paths.

    Once a class is imported, a later config file may name it without its module.
    """
    for key, base in _BASES.items():
        if isinstance(section := sections.get(key), dict) and "." in str(section.get("class_path")):
            yield _find(key, str(section["class_path"]), base)


def _own_sections(sections: dict[str, Any]) -> set[str]:
    """The config's top-level keys that LightningCLI does not know, to be ignored. Raises if one looks like a typo."""
    own = {str(key) for key in sections if str(key).partition(".")[0] not in _SECTIONS}
    for key in sorted(own):
        if nearest := difflib.get_close_matches(key.partition(".")[0].lower(), _SECTIONS, n=1, cutoff=0.8):
            raise PipeConfigError(f"The config has the unknown key `{key}`. Did you mean `{nearest[0]}`?")
        _note(f"`{key}` is no standard section of a config, and is ignored.")
    return own


def _build(key: str, base: type, given: Namespace) -> Any:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(base, key, fail_untyped=False)
    with blamed_on(f"Cannot build the {key}"), importing_from_here():
        try:
            return parser.instantiate(Namespace(**{key: given.clone()}))[key]
        except ValueError as error:
            raise (error.__cause__ or error) from None  # the parser wraps the constructor's error in a list of types


def _find(key: str, path: str, base: type = object) -> type:
    with blamed_on(f"{key}: cannot import {path}"), importing_from_here():
        found = pkgutil.resolve_name(path)
    if not isinstance(found, type) or not issubclass(found, base if base is object else every(base)):
        raise PipeConfigError(f"{key}: {path} is no subclass of {base.__name__}. Give a module and a class in it.")
    return found


@contextmanager
def importing_from_here() -> Iterator[None]:
    """A context that puts the working directory on the import path, which a console command lacks."""
    here = str(Path.cwd())
    sys.path.insert(0, here)
    try:
        yield
    finally:
        sys.path.remove(here)


@contextmanager
def blamed_on(context: str) -> Iterator[None]:
    """A context manager that re-raises errors of the user's code as one-line `PipeConfigError`s beginning `context`."""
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


def _note(text: str) -> None:
    print(f"lightning-pipe: note: {text}", file=sys.stderr)
