"""Digests of what a user's code says. Comments, docstrings, layout and the files' paths do not count."""

import ast
import dis
import hashlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from fedminimax.config.user_code import Reference, is_module

PACKAGE = __name__.partition(".")[0]
LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
SCRIPT_TEST = "__name__ == '__main__'"


def is_own(part: Any) -> bool:
    """Return whether a part is the user's own code. As in topk:0.05, a number may follow a built-in one's name."""
    return callable(part) or (isinstance(part, str) and bool(re.search(r":(?![\d.])", part)))


def digests_of(config: Any, parts: Iterable[str]) -> dict[str, str]:
    """Return a digest for each of these settings that names the user's own code, which must have been loaded."""
    digests = {}
    for name in parts:
        value = getattr(config, name)
        # A setting such as --metrics names several parts.
        named = {f"{name} {n}": each for n, each in enumerate(value)} if isinstance(value, tuple) else {name: value}
        for key, part in named.items():
            if not is_own(part):
                continue
            target = part.target if isinstance(part, Reference) else part
            if isinstance(target, str):
                digests[key] = digest_of(target)
            else:
                # Bytecode changes with Python's version, so only digests of one version are compared.
                digests[f"{key} {sys.implementation.cache_tag}"] = _digest(_object(target, set()))
    return digests


def digest_of(reference: str) -> str:
    """Return the digest of `file.py:name`, or of `package.module:name` once it is imported."""
    source = reference.rpartition(":")[0]
    return _digest(_file(Path(source)) if source.endswith(".py") else _module(source))


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [key.split()[0] for key in old if new.get(key, old[key]) != old[key]]


def _digest(outline: Any) -> str:
    return hashlib.sha256(repr(outline).encode()).hexdigest()[:32]


def _module(name: str) -> list[Any]:
    """Return a module's outline. An installed library has none, since it may be upgraded as PyTorch may."""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    is_library = LIBRARY_FOLDERS & set(file.parts) or name.partition(".")[0] in (PACKAGE, *sys.stdlib_module_names)
    if is_library or file.suffix != ".py" or not file.is_file():
        return []
    return _file(file, file.parents[name.count(".") + (file.stem == "__init__")])


def _file(first: Path, root: Path | None = None) -> list[Any]:
    """Return the outlines of the file and of all that it imports from below `root`, which is usually its own folder."""
    files, outlines = [first], []
    for file in files:
        try:
            tree = ast.parse(importlib.util.decode_source(file.read_bytes()))
        except (OSError, SyntaxError, ValueError):
            continue  # Python would have failed on it, had it been imported.
        tree.body = [node for node in tree.body if not _runs_only_as_script(node)]
        outlines.append(_syntax(tree))
        files += [found for found in dict.fromkeys(_imported(tree, file, root or first.parent)) if found not in files]
    return outlines


def _runs_only_as_script(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == SCRIPT_TEST


def _imported(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
        start = file.parent.joinpath(*[".."] * (level - 1)).resolve() if level else root
        for words in (f"{package}.{alias.name}".strip(".").split(".") for alias in node.names):
            for length in range(1, len(words) + 1) if words[0] != PACKAGE else ():
                path = start.joinpath(*words[:length])
                yield from filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py")))


def _syntax(node: Any) -> Any:
    """Unlike `ast.dump`, this leaves out the empty fields that each version of Python adds."""
    if isinstance(node, list):
        return [_syntax(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    return type(node).__name__, [(name, _syntax(x)) for name, x in ast.iter_fields(node) if x not in (None, [])]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _object(value: Any, seen: set[int]) -> Any:
    """A script or a notebook also holds the settings of its runs, so of it only what `value` uses counts."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple):
        return [_object(item, seen) for item in value]
    if isinstance(value, partial):
        return _object((value.func, value.args, *value.keywords.items()), seen)
    if isinstance(value, classmethod | staticmethod | property):
        return _object(value.fget if isinstance(value, property) else value.__func__, seen)
    if id(value) in seen:
        return None
    seen.add(id(value))
    if is_module(value):  # The code of its layers. Their shapes are compared elsewhere.
        return _object(tuple(dict.fromkeys(map(type, value.modules()))), seen)
    if inspect.ismodule(value):
        return _module(value.__name__)
    if not isinstance(value, type | FunctionType):
        return None
    if value.__module__ != "__main__":
        return value.__qualname__, _module(value.__module__)
    if isinstance(value, type):
        members = ((name, x) for name, x in vars(value).items() if name == "__init__" or not name.startswith("__"))
        return _object((*value.__bases__, *members), seen)
    defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).items())
    return _object(defaults, seen), _instructions(value.__code__, value.__globals__, seen)


def _instructions(code: CodeType, names: Mapping[str, Any], seen: set[int]) -> list[Any]:
    def operand(step: dis.Instruction) -> Any:
        if isinstance(step.argval, CodeType):
            return _instructions(step.argval, names, seen)
        if step.opname == "LOAD_GLOBAL":
            return step.argval, _object(names.get(step.argval), seen)
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval

    return [(step.opname, operand(step)) for step in dis.get_instructions(code)]
