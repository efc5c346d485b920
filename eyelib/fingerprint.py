"""Digests of code and objects as they are in memory, so that no cache serves other code's results.

A function's digest covers its bytecode, closure and defaults, and all that it names in turn, down
to installed libraries. So it changes with a patch made in a notebook, and not with a comment.
"""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from eyelib.errors import EyelibError

PLAIN = (type(None), int, float, str, PurePath, np.generic)
# These modules store results and shape none, so they count as libraries.
STORAGE = [f"eyelib.{name}" for name in ("cache", "errors", "fingerprint", "runs", "storage")]
SPECIAL_METHODS = ("__init__", "__post_init__", "__call__", "__getitem__")
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
SOURCES = {str(path): path.read_bytes() for path in Path(__file__).parent.rglob("*.py")}


class Fingerprint:
    """The `digest` of some `things`, and the names of the reader's `own` functions among them."""

    def __init__(self, *things: object) -> None:
        self.own: set[str] = set()
        self._files: set[str] = set()
        total, waiting = hashlib.sha256(), list(things)
        seen: dict[int, tuple[int, object]] = {}  # holding each object keeps its id its own
        while waiting:
            thing = waiting.pop()
            if isinstance(thing, bytes):
                total.update(thing)
            elif isinstance(thing, PLAIN):
                total.update(f"{thing!r},".encode())
            elif id(thing) in seen:
                waiting.append(seen[id(thing)][0])
            else:
                if not isinstance(thing, tuple | frozenset):  # Python shares equal ones at will
                    seen[id(thing)] = len(seen), thing
                parts = list(self._parts(thing))
                waiting += [*parts, len(parts)]
        self.digest = total.hexdigest()

    def refuse_stale(self) -> None:
        """Stop if one of eyelib's files was edited after Python had loaded it."""
        for file in sorted(self._files & set(SOURCES)):
            if Path(file).read_bytes() != SOURCES[file] and not _autoreloading():
                raise EyelibError(
                    f"{file} has changed since it was imported, so the change wouldn't take "
                    "effect. Restart Python, or the notebook's kernel."
                )

    def _parts(self, thing: Any) -> Iterator[object]:  # noqa: ANN401
        if isinstance(thing, FunctionType):
            yield from self._of_function(thing)
        elif isinstance(thing, type):
            yield from _of_class(thing)
        elif isinstance(thing, ModuleType):
            yield thing.__name__
        elif isinstance(thing, CodeType):
            yield from (thing.co_code, thing.co_consts, thing.co_names)
        elif isinstance(thing, MethodType):
            yield from (thing.__func__, thing.__self__)
        elif isinstance(thing, property):
            yield thing.fget
        elif isinstance(thing, dict):
            yield from thing.items()
        elif isinstance(thing, list | tuple):
            yield from thing
        elif isinstance(thing, set | frozenset):
            yield from sorted(thing, key=repr)
        elif hasattr(thing, "untyped_storage"):  # a tensor, without importing PyTorch
            yield from (str(thing.dtype), thing.requires_grad, thing.detach().cpu().float().numpy())
        elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            yield from (str(thing.dtype), thing.shape, thing.tobytes())
        elif hasattr(thing, "__wrapped__"):
            yield thing.__wrapped__
        elif hasattr(thing, "named_parameters"):  # a layer is the same in training and out of it
            yield from (type(thing), {**vars(thing), "training": None})
        else:
            yield from _of_instance(thing)

    def _of_function(self, function: FunctionType) -> Iterator[object]:
        home = function.__globals__
        if _is_library(home):
            yield from (function.__qualname__, getattr(function, "__wrapped__", None))
            return
        self._files.add(function.__code__.co_filename)
        if not _is_eyelib(home):
            self.own.add(function.__qualname__)
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield from (cell.cell_contents for cell in function.__closure__ or () if cell != CellType())
        variables, attributes = _names_in(function.__code__)
        spaces = [home]
        if not _is_eyelib(home):  # it may import a module of the reader's as it runs
            imported = [vars(sys.modules[name]) for name in attributes if name in sys.modules]
            spaces += [space for space in imported if not _is_library(space)]
        for space in spaces:  # `losses.student_loss` names a module, and then a function in it
            for name in [n for n in (variables if space is home else attributes) if n in space]:
                if not isinstance(value := space[name], ModuleType):
                    _refuse_missed_patch(space, name, value)
                    yield value
                elif not (_is_library(vars(value)) or any(vars(value) is s for s in spaces)):
                    spaces.append(vars(value))


def fingerprint(*things: object) -> str:
    """A SHA-256 of functions, classes, networks or plain values, for a cache's key."""
    return Fingerprint(*things).digest


def _of_class(kind: type) -> Iterator[object]:
    yield from (kind.__qualname__, kind.__bases__)
    module = sys.modules.get(kind.__module__)
    library = module is not None and _is_library(vars(module))
    for name, value in vars(kind).items():
        if name.startswith("__") and name not in SPECIAL_METHODS:
            continue
        if not library or (isinstance(value, FunctionType) and not _is_library(value.__globals__)):
            yield name, value  # of a library's class, only the methods that a reader has replaced


def _of_instance(thing: object) -> Iterator[object]:
    """The description that `copy` would rebuild it from. A lock or an open file has none."""
    yield type(thing)
    try:
        recipe = thing.__reduce_ex__(4)
    except TypeError:
        return
    for part in [recipe] if isinstance(recipe, str) else recipe:
        yield list(part) if isinstance(part, Iterator) else part


@cache
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The global variables that some code reads, and all its names, those of attributes too."""
    loads = [
        one for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    ]
    variables, names = {one.argval for one in loads} - {"__file__"}, set(code.co_names)
    for inner in (_names_in(one) for one in code.co_consts if isinstance(one, CodeType)):
        variables, names = variables.union(inner[0]), names.union(inner[1])
    return sorted(variables), sorted(names - {"__file__"})  # a folder may move


def _is_eyelib(space: dict[str, Any]) -> bool:
    return space.get("__name__", "").split(".")[0] == "eyelib"


def _is_library(space: dict[str, Any]) -> bool:
    if _is_eyelib(space):
        return space["__name__"] in STORAGE
    if file := space.get("__file__"):
        return file.startswith(STANDARD_LIBRARY) or "-packages" in file
    return space.get("__name__") in sys.builtin_module_names


def _refuse_missed_patch(space: dict[str, Any], name: str, value: object) -> None:
    """After `from a import f`, replacing `a.f` changes nothing for the module that imported it."""
    if not (_is_eyelib(space) and isinstance(value, FunctionType | type)):
        return
    home = vars(sys.modules.get(value.__module__, sys))
    now = home.get(name, value)
    reloaded = _autoreloading() and getattr(now, "__module__", None) == value.__module__
    if _is_eyelib(home) and now is not value and value.__name__ == name and not reloaded:
        raise EyelibError(
            f"{value.__module__}.{name} was replaced, but {space['__name__']} still uses the "
            f"original. Replace {space['__name__']}.{name} too, or edit the file and restart."
        )


def _autoreloading() -> bool:
    return "IPython.extensions.autoreload" in sys.modules  # it updates old functions in place
