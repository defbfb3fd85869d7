"""Serves the tables of `aliases.py`. A module that has moved is imported only when its old path is."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

from torchtitan_ext.compat.aliases import ARGUMENTS, MEMBERS, METHODS, MODULES, NAMES, OVERRIDES, SWITCHES

_PACKAGE = "torchtitan_ext."
_AMENDED = {key.partition(":")[0] for key in (*NAMES, *MEMBERS, *METHODS, *OVERRIDES, *ARGUMENTS, *SWITCHES)}


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _resolve(target: str) -> Any:
    return pkgutil.resolve_name(_PACKAGE + target)


class _Finder:
    """Also the loader of the modules that have moved."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        short = name.removeprefix(_PACKAGE) if name.startswith(_PACKAGE) else None
        if short in MODULES:
            return ModuleSpec(name, self, is_package=MODULES[short] is None)  # type: ignore[arg-type]
        if short in _AMENDED and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _AmendingLoader(name, spec.origin)
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        if (path := MODULES[module.__name__.removeprefix(_PACKAGE)]) is None:
            return
        successor = importlib.import_module(_PACKAGE + path)
        names = {name: _resolve(target) for name, target in _entries(NAMES, module.__name__).items()}
        if names.keys().isdisjoint(vars(successor)):
            vars(successor).update(names)
            sys.modules[module.__name__] = successor  # the very same module, so that a patch of it takes effect
        else:  # a name has another meaning there
            vars(module).update({name: x for name, x in vars(successor).items() if not name.startswith("__")} | names)


class _AmendingLoader(SourceFileLoader):
    """For a module that is where it was, but has lost a name, or has renamed a member or an argument."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if moved := _entries(NAMES, module.__name__):
            module.__getattr__ = functools.partial(_moved_name, module.__name__, moved)  # type: ignore[method-assign]
        for table, amend in ((ARGUMENTS, _with_old_keywords), (SWITCHES, _with_old_switch)):
            for path, entry in _entries(table, module.__name__).items():
                *classes, name = path.split(".")
                owner = functools.reduce(getattr, classes, module)
                setattr(owner, name, amend(getattr(owner, name), entry))
        for path, new_name in _entries(OVERRIDES, module.__name__).items():
            owner_name, name = path.split(".")
            owner = getattr(module, owner_name)
            setattr(owner, name, vars(owner)[new_name])
            setattr(owner, new_name, _Forwarded(name))
        for members, descriptor in ((MEMBERS, _old_member), (METHODS, _OldMethod)):
            for path, target in _entries(members, module.__name__).items():
                owner_name, name = path.split(".")
                setattr(getattr(module, owner_name), name, descriptor(target))


def _entries(table: Mapping[str, Any], module: str) -> dict[str, Any]:
    prefix = f"{module.removeprefix(_PACKAGE)}:"
    return {key.removeprefix(prefix): value for key, value in table.items() if key.startswith(prefix)}


def _moved_name(module: str, moved: Mapping[str, str], name: str) -> Any:
    if name not in moved:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _resolve(moved[name])


def _old_member(target: str) -> property:
    if ":" in target:
        return property(lambda self: _resolve(target)(self))
    return property(attrgetter(target), lambda self, value: setattr(self, target, value))


class _OldMethod:
    def __init__(self, target: str) -> None:
        self._target = target

    def __get__(self, instance: object, owner: type) -> Any:
        return _resolve(self._target).__get__(instance, owner)


class _Forwarded:
    """Reads another attribute. Unlike a property, it gives way to an instance's own value."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self._name)


def _with_old_keywords(function: Callable[..., Any], renames: Mapping[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def accepting_both(*args: Any, **keywords: Any) -> Any:
        # The old name wins: `dataclasses.replace` adds the field's present value under the new one.
        renamed = {new: keywords.pop(old) for old, new in renames.items() if old in keywords}
        return function(*args, **keywords | renamed)

    return accepting_both


def _with_old_switch(function: Callable[..., Any], switch: tuple[str, int, str]) -> Callable[..., Any]:
    name, place, target = switch

    @functools.wraps(function)
    def accepting_it(*args: Any, **keywords: Any) -> Any:
        is_on = keywords.pop(name, False)
        if len(args) > place and isinstance(args[place], bool):  # which the argument that has its place now never is
            is_on, args = args[place], args[:place] + args[place + 1 :]
        if is_on and function.__name__ != "__init__":
            return _resolve(target)(*args, **keywords)
        if is_on:
            object.__setattr__(args[0], "__class__", _resolve(target))
        return function(*args, **keywords)

    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    parameters.insert(place, inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=False))
    accepting_it.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return accepting_it
