"""Lists what users can call or type. `python -m tests.release.surface` prints it, to record a new release."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
from unittest import mock

from lightning_pipe import cli

MODULES = ("lightning_pipe", "lightning_pipe.comm", "lightning_pipe.schedule")
# They lack an underscore only because other parts of the package use them. No page of the docs has them.
INTERNAL = {"choose_launcher", "is_distributed", "set_world_ranks", "steps", "syncs_batchnorm", "local_lanes"}
MADE_BY_THE_TOPOLOGY = {"Group"}
KINDS = {inspect.Parameter.KEYWORD_ONLY: "keyword", inspect.Parameter.POSITIONAL_ONLY: "position"}


def parameters(function):
    """The name, kind and default of each."""
    return [
        [each.name, KINDS.get(each.kind, "either"), "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def is_ours(kind):
    return kind.__module__.startswith("lightning_pipe.")


def members(kind):
    """The public ones that we add. Those that override another library's are that library's to keep."""
    foreign = {name for base in kind.__mro__ if not is_ours(base) for name in dir(base)}
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)} - foreign
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    return sorted(name for name in names - INTERNAL if not name.startswith("_"))


def describe(path, thing):
    if isinstance(thing, enum.EnumMeta):
        yield from ((f"{path}.{each.name}", repr(each.value)) for each in thing)
    elif isinstance(thing, type):
        if issubclass(thing, BaseException):
            yield from ((f"{path} is a {base.__name__}", None) for base in thing.__mro__[1:-2])
        else:
            yield path, None if thing.__name__ in MADE_BY_THE_TOPOLOGY else parameters(thing)
        for name in members(thing):
            member = getattr(thing, name, None)
            yield f"{path}.{name}", parameters(member) if inspect.isroutine(member) else None
    elif callable(thing):
        yield path, parameters(thing)
    else:
        yield from ((f"{path} has {each!r}", None) for each in thing)


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        cli.main([])
    [commands] = (action for action in parse.call_args.args[0]._actions if isinstance(action.choices, dict))
    for command, parser in commands.choices.items():
        places = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions[1:]:  # the first is --help
            for name in action.option_strings or [f"argument {places.index(action) + 1}"]:
                yield f"lightning-pipe {command} {name}", f"nargs={action.nargs} default={action.default!r}"
                yield from ((f"lightning-pipe {command} {name} {choice}", None) for choice in action.choices or ())


def surface():
    found = dict(flags())
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
