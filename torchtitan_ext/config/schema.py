"""Which options exist: the trainer's own, and those of the extensions."""

import importlib
import re
import sys
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from pydantic.fields import FieldInfo

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.options import Options
from torchtitan_ext.errors import UserError

CORE_GROUPS: dict[str, type[Options]] = {
    field.name: field.type
    for field in fields(Config)
    if isinstance(field.type, type) and issubclass(field.type, Options)
}


def options_of(group: type[Options]) -> dict[str, FieldInfo]:
    """The group's declarations, by dotted key."""
    return {str(field.alias): field for field in group.model_fields.values()}


def declared_options(extensions: Iterable[type[Options]] = ()) -> dict[str, FieldInfo]:
    """Every declaration, by dotted key."""
    declared: dict[str, FieldInfo] = {}
    owners: dict[str, str] = {}
    for group in (*CORE_GROUPS.values(), *extensions):
        for name, field in group.model_fields.items():
            owner, key = f"{group.__module__}:{group.__name__}.{name}", field.alias or ""
            if not re.fullmatch(r"\w+(\.\w+)+", key):
                raise UserError(f'{owner} needs a dotted key. Declare it with option("section.{name}", default).')
            if key in owners:
                raise UserError(f"{owner} declares {key}, which {owners[key]} has already. Give it another key.")
            declared[key], owners[key] = field, owner
    return declared


def import_extension(name: str) -> type[Options]:
    """The class that `module:Class` names. The module may be in the current directory."""
    module_name, _, class_name = name.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), class_name)):
        raise UserError(f'{name!r} is not of the form "module:Class", such as "my_package.hooks:MyExtension"')
    # Last, so that a stray file here cannot hide an installed package. It stays for the extension's later imports.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # whatever the user's module raises
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise UserError(f"there is no module {module_name}; install it, or run from its folder") from None
        raise UserError(
            f'importing {module_name} failed with {type(error).__name__}: {error}; python -c "import {module_name}" '
            "shows where"
        ) from error
    extension = getattr(module, class_name, None)
    if not (isinstance(extension, type) and issubclass(extension, Options)):
        raise UserError(f"{module_name} has no subclass of torchtitan_ext.extension.Extension named {class_name}")
    return extension
