"""An errand is a call of a library whose result the step drops, such as `wandb.log(...)` or `self.db.execute(...)`.

What it does cannot be seen or undone, so only the step's one real run may make it.
"""

import inspect
import operator
import socket
import ssl
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, reduce, wraps
from itertools import takewhile
from subprocess import Popen
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from lightning_pipe.compat.python import frame_at
from lightning_pipe.patching import replaced
from lightning_pipe.replay.intercept import is_in_glue
from lightning_pipe.rows.doubt import is_library
from lightning_pipe.rows.reach import Spot, is_scripts_file, is_scripts_frame, item_at, swapped
from lightning_pipe.rows.source import Dotted, statements_in

# Is told of an errand that the step is about to make, and says whether to leave it out.
Skip = Callable[[str], bool]
# The rest of the standard library changes only its arguments, or writes to what has a screen of its own.
_REACHING_OUT = frozenset({
    "sqlite3", "queue", "socket", "ssl", "subprocess", "multiprocessing", "concurrent", "urllib", "http", "smtplib",
    "shelve", "dbm", "zipfile", "tarfile",
})  # fmt: skip
_EXITS = ((socket.socket, "connect"), (socket.socket, "sendall"), (ssl.SSLSocket, "sendall"), (Popen, "__init__"))
_FOLLOWED = ("numpy", "torchmetrics")
_IS_MUTABLE, _IS_IMMUTABLE = 1 << 9, 1 << 8  # flags of a type


@cache
def _is_foreign(module: str) -> bool:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return top.lstrip("_") in _REACHING_OUT
    if is_library(module) or top in _FOLLOWED:
        return module.startswith("torch.utils.tensorboard")
    return not _is_scripts(sys.modules.get(top))


def _is_scripts(module: ModuleType | None) -> bool:
    if module is None:
        return True
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return is_scripts_file(next(filter(None, places), ""))


class Errands:
    """Those that the script's files have."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._names: set[str] = set()
        self._functions: set[tuple[ModuleType, str]] = set()
        self._kinds: set[type] = set()  # of libraries' objects that the script names, such as `wandb.run`
        self._methods: dict[type, list[tuple[type, str]]] = {}  # each with the class that defines it

    def look_at(self, modules: Iterable[str]) -> None:
        for name in set(modules):
            file = getattr(module := sys.modules.get(name), "__file__", None)
            if module is None or file is None or not is_scripts_file(file) or is_library(name):
                continue
            statements = statements_in(file)
            self._files.add(file)
            self._names.update(statements.lines)
            for callee in statements.callees:
                with suppress(AttributeError, KeyError):
                    owner, key = _holder_of(callee, module, statements.imports)
                    if not isinstance(owner, ModuleType):
                        self._kinds.add(type(owner))
                    elif inspect.isroutine(found := vars(owner)[key]) and _is_foreign(found.__module__ or "builtins"):
                        self._functions.add((owner, key))
        self._methods.clear()

    def _methods_of(self, kind: type) -> list[tuple[type, str]]:
        if kind not in self._methods:
            owners = {name: base for base in reversed(kind.__mro__) for name in self._names.intersection(vars(base))}
            found = [(base, name) for name, base in owners.items() if _is_foreign(base.__module__)]
            self._methods[kind] = [] if issubclass(kind, (Tensor, nn.Module)) else found
        return self._methods[kind]

    @contextmanager
    def screened(self, objects: Sequence[Spot], skip: Skip) -> Iterator[None]:
        """`objects` are those that the script keeps."""
        with ExitStack() as stack:
            screen, kinds = _Skipping(skip, self._files, stack), set(self._kinds)
            for container, key in objects:
                kinds.add(kind := type(item := item_at(container, key)))
                if names := {name for base, name in self._methods_of(kind) if not _can_change(base)}:
                    stack.enter_context(swapped(container, key, _Front(item, names, screen)))
            for base, name in {each for kind in kinds for each in self._methods_of(kind)}:
                if isinstance(method := vars(base)[name], FunctionType):
                    stack.enter_context(replaced(base, name, screen.around_method(method, name, base)))
            for module, name in self._functions:
                stack.enter_context(swapped(vars(module), name, screen.around(vars(module)[name], name)))
            for owner, name in _EXITS:
                stack.enter_context(replaced(owner, name, _announced(getattr(owner, name), skip)))
            yield


def _can_change(kind: type) -> bool:
    return kind.__flags__ & (_IS_MUTABLE | _IS_IMMUTABLE) == _IS_MUTABLE


def _announced(function: Callable, skip: Skip) -> Callable:
    """For a way out of the process. The step wants the answer, so the probe cannot leave it out."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_in_glue() and not _is_frameworks_own() and skip("the step sends a request or starts a process"):
            warn_of_trial("the step uses the answer of a server or a process")
        return function(*args, **kwargs)

    return call


def _is_frameworks_own() -> bool:
    """Such as a process of the compiler's, or a message to another rank."""
    frames = (frame for frame, _ in traceback.walk_stack(frame_at(2)))
    inner = takewhile(lambda frame: not is_scripts_frame(frame), frames)
    return any(is_library(frame.f_globals.get("__name__", "")) for frame in inner)


def _holder_of(callee: Dotted, module: ModuleType, imports: dict[str, Dotted]) -> tuple[Any, str]:
    if callee[0] not in imports:
        return reduce(inspect.getattr_static, callee[:-1], module), callee[-1]
    top, *path = *imports[callee[0]], *callee[1:]
    return reduce(inspect.getattr_static, path[:-1], sys.modules[top]), (path or [""])[-1]


class _Skipping:
    def __init__(self, skip: Skip, files: set[str], stack: ExitStack) -> None:
        self._skip, self._files, self._stack = skip, files, stack
        self._skipped: dict[int, list[tuple[str, Callable[[], Any]]]] = {}  # by the id of the object
        self._watched: set[type] = set()

    def around(self, function: Callable, name: str, item: object = None) -> Callable:
        """For a function, or a bound method of `item`."""

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._skips(name, item, partial(function, *args, **kwargs)):
                self.catch_up(item)
                return function(*args, **kwargs)

        return call

    def around_method(self, function: Callable, name: str, kind: type) -> Callable:
        @wraps(function)
        def call(item: object, /, *args: Any, **kwargs: Any) -> Any:
            if not self._skips(name, item, partial(function, item, *args, **kwargs)):
                return function(item, *args, **kwargs)
            return self._watch(kind)

        return call

    def _skips(self, name: str, item: object, call: Callable[[], Any]) -> bool:
        if not (self._is_dropped(name, frame_at(2)) and is_in_glue()):
            return False
        if (is_skipped := self._skip(f"the step calls `{name}` for its effect")) and item is not None:
            self._skipped.setdefault(id(item), []).append((name, call))
        return is_skipped

    def _is_dropped(self, name: str, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return file in self._files and frame.f_lineno in statements_in(file).lines.get(name, ())

    def catch_up(self, item: object) -> None:
        """A step that goes on to use the object, such as a sampler whose steps it has set, needs the call after all."""
        for name, call in self._skipped.pop(id(item)) if id(item) in self._skipped and is_in_glue() else ():
            warn_of_trial(f"the step calls `{type(item).__name__}.{name}` and then uses that object")
            call()

    def _watch(self, kind: type) -> None:
        read: Any = kind.__getattribute__

        def get(item: object, name: str) -> Any:
            if name[:2] != "__" and not self._is_dropped(name, frame_at(1)):
                self.catch_up(item)
            return read(item, name)

        if kind not in self._watched:
            self._watched.add(kind)
            self._stack.enter_context(replaced(kind, "__getattribute__", get))


def warn_of_trial(reason: str) -> None:
    warnings.warn(
        f"Since {reason}, that call was also made in a trial run on a few rows. If it sends or stores something, make "
        "it in a hook.",
        stacklevel=1,
    )


class _Front:
    """Stands in the place of an object whose class is written in C, and cannot be changed."""

    def __init__(self, item: object, names: set[str], screen: _Skipping) -> None:
        methods = {name: screen.around(each, name, item) for name in names if callable(each := getattr(item, name))}
        vars(self).update(methods, fronted=item, screen=screen)

    def __getattr__(self, name: str) -> Any:
        vars(self)["screen"].catch_up(item := vars(self)["fronted"])
        return getattr(item, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["fronted"], name, value)

    def __bool__(self) -> bool:
        return operator.truth(vars(self)["fronted"])


def _passed_on(name: str) -> Callable:
    return lambda self, *args, **kwargs: getattr(vars(self)["fronted"], name)(*args, **kwargs)


for _name in ("len", "iter", "next", "contains", "getitem", "setitem", "call", "enter", "exit"):
    setattr(_Front, f"__{_name}__", _passed_on(f"__{_name}__"))
