"""Loading `file.py:name` and `package.module:name`."""

import functools
import importlib
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from fedminimax.config.catalog import Catalog
from fedminimax.errors import InputError, describe, suggestion

# Stands where a module's name would, for what was given from Python and has no name to import it by.
IN_MEMORY = "memory"


class Reference(str):
    """The name of an object that was given as such. It is stored as text, and loads as that very object."""

    target: Any

    @classmethod
    def to(cls, target: Any, name: str = "") -> "Reference":
        """With a `name`, or for a module, nothing can be imported by it."""
        if isinstance(target, Reference):
            return target
        source = IN_MEMORY if name or is_module(target) else target.__module__
        reference = cls(f"{source}:{name or getattr(target, '__qualname__', type(target).__name__)}")
        reference.target = target
        return reference


def is_module(value: object) -> bool:
    """Whether it is an nn.Module. Settings load without torch, and without it there can be none."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def load_part(catalog: Catalog, name: str) -> Any:
    """A built-in function, or the user's."""
    if not callable(found := catalog.load(name) if name in catalog else load(name)):
        raise InputError(f"--{catalog.kind} {name} is a {type(found).__name__}. Name a function.")
    return found


def call_part(kind: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. If it fails, the message says which it was."""
    try:
        return function(*arguments)
    except InputError:
        raise
    except Exception as error:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise InputError(f"your {kind} {name} fails with {describe(error)}. Fix it.") from error


def base_of(catalog: Catalog, kind: type) -> str:
    """The name of the built-in part that a class extends, or nothing."""
    names = {entry.target: entry.name for entry in reversed(catalog.entries)}
    found = (vars(each).get("catalog_name") or names.get(f"{each.__module__}:{each.__name__}") for each in kind.__mro__)
    return next(filter(None, found), "")


@functools.cache
def to_subclass(catalog: Catalog, name: str) -> type:
    """A built-in class that knows its name, since names that share a class may differ in their defaults."""
    parent = catalog.load(name)
    return type(name, (parent,), {"catalog_name": name, "__module__": f"fedminimax.{catalog.kind}s"})


def load_class(catalog: Catalog, name: str, base: type) -> Any:
    if name in catalog:
        return catalog.load(name)
    found = load(name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"--{catalog.kind} {name} must be a subclass of fedminimax.{base.__name__}.")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError(f"--{catalog.kind} {name} has no method {' or '.join(missing)}. Add it.")
    return found


def call_with(kind: str, function: Callable[..., Any], keywords: Mapping[str, Any], *positional: Any) -> Any:
    """Call `function` with what --KIND-args gave."""
    check_call(kind, function, keywords, *positional)
    return function(*positional, **keywords)


def check_call(kind: str, function: Callable[..., Any], keywords: Mapping[str, Any], *positional: Any) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise InputError(f"{function.__name__} takes ({takes}): {error}. Check --{kind}-args.") from None


def load(reference: str) -> Any:
    if isinstance(reference, Reference):
        return reference.target
    source, _, name = reference.rpartition(":")
    if source == IN_MEMORY:
        raise InputError(
            f"this run was given a Python object, {name}, which no name imports. Give it again from Python: to "
            "Config in order to go on, or as in load(run, model=module)."
        )
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except Exception as error:
        raise InputError(f"importing {source} failed with {describe(error)}. Fix it, or check the name.") from error
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        hint = suggestion(name, defined) or f" It has: {', '.join(defined[:12]) or 'no function or class'}."
        raise InputError(f"{source} defines no {name!r}.{hint}")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    with _searching_first(Path.cwd()):  # `python -m` searches the working folder; the installed command does not.
        return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_fedminimax_user_{zlib.crc32(bytes(path)):x}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _searching_first(path.parent):  # The file may import its neighbours.
        spec.loader.exec_module(module)
    return module


@contextmanager
def _searching_first(folder: Path) -> Iterator[None]:
    """Afterwards the folder is searched last: it can serve a late import, but cannot shadow one of ours."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
