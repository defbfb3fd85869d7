"""Loading a config: defaults, then the file, then the overrides."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError, create_model

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.files import find_config, flatten, read_settings
from torchtitan_ext.config.flags import read_flags
from torchtitan_ext.config.options import Notice, Options, option
from torchtitan_ext.config.schema import CORE_GROUPS, declared_options, import_extension, options_of
from torchtitan_ext.config.settings import Report, Setting
from torchtitan_ext.config.spellings import implied_values, in_spelling
from torchtitan_ext.config.tables import gather_tables
from torchtitan_ext.config.translate import choose, translate
from torchtitan_ext.config.values import read_value, show
from torchtitan_ext.errors import UserError

__all__ = ["as_written", "config_from_values", "find_config", "load_config", "recorded_config", "with_values"]

# Only the families know their flavors. The config stands below them, so it finds them by name, as it does extensions.
_REVIEW_FLAVOR = "torchtitan_ext.models.families:review_flavor"


def load_config(
    source: str | Path | Mapping[str, Any] | Config | None,
    overrides: Sequence[str] = (),
    extensions: Sequence[type[Options]] = (),
    values: Mapping[str, Any] | None = None,
) -> Config:
    """Read a file or shipped config (None for the defaults) with `overrides`, words of a command line, on top.

    `source` may also be values or a config, and more `values` go on top of all. Raises one `UserError` that lists
    every problem.
    """
    report = Report()
    flags = read_flags(overrides, report)
    for flag in flags:
        if flag.key == "job.config_file" and (value := read_value(flag, str, report)) is not ...:
            source = value
    if isinstance(source, Config):
        path, settings, extensions = source.source, list(source.settings), [type(each) for each in source.extensions]
    elif source is None or isinstance(source, Mapping):
        path, settings = None, _as_settings(source or {})
    else:
        path = find_config(source)
        settings = read_settings(path, report)
    settings += [flag for flag in flags if flag.key != "job.config_file"]
    return _resolve([*settings, *_as_settings(values or {})], extensions, path, report)


def config_from_values(values: Mapping[str, Any], extensions: Sequence[type[Options]] = ()) -> Config:
    """The defaults with `values`, by dotted key, on top."""
    return load_config(values, extensions=extensions)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """What loading `config` with `values` as further overrides would have given."""
    return load_config(config, values=values)


def recorded_config(values: Mapping[str, Any], extensions: Sequence[type[Options]]) -> Config:
    """A run's config from its `flat` values, as they are. Those of other extensions can be read only by key."""
    declared = declared_options(extensions)
    others = (key for key in values if key not in declared)
    fields: dict[str, Any] = {f"value_{index}": (Any, option(key, None)) for index, key in enumerate(others)}

    def filled(group: type[Options]) -> Any:
        return group.model_validate({key: values[key] for key in options_of(group) if key in values})

    groups = (*extensions, create_model("Recorded", __base__=Options, **fields))
    return Config(**{name: filled(group) for name, group in CORE_GROUPS.items()}, extensions=tuple(map(filled, groups)))


def as_written(config: Config, key: str, value: Any) -> tuple[str, Any]:
    """The dotted key and the value that set the canonical `key` to `value` in the config's file.

    That is the file's own spelling where it has one. If the key returned is not `config.in_file[key].spelling`, the
    old spelling cannot say this value, and its line must go.
    """
    setting = config.in_file.get(key)
    return (in_spelling(setting.spelling, key, value) if setting else None) or (key, value)


def _as_settings(values: Mapping[str, Any]) -> list[Setting]:
    return [Setting(key, str(value) if isinstance(value, Path) else value, key) for key, value in flatten(values)]


def _resolve(settings: list[Setting], built_in: Sequence[type[Options]], path: Path | None, report: Report) -> Config:
    extensions = _with_outside_extensions(built_in, settings, report)
    declared = declared_options(extensions)
    ignore_keys, _ = _early_list("job.ignore_keys", settings)
    translated = translate(gather_tables(settings, declared), declared, ignore_keys, report)
    chosen = choose(translated, declared, report)

    values = {key: setting.value for key, setting in chosen.items()}
    values = implied_values({setting.key for setting in settings}, values) | values
    config = Config(
        **{name: _validate(group, values, chosen, report) for name, group in CORE_GROUPS.items()},  # type: ignore[arg-type]
        extensions=tuple(_validate(group, values, chosen, report) for group in extensions),
        given_keys=frozenset(chosen),
        source=path,
        settings=tuple(settings),
        in_file={setting.key: setting for setting in translated if setting.file},
    )
    _review(config, chosen, report)
    if report.problems:
        raise report.as_error()
    return replace(config, notices=tuple(dict.fromkeys(report.notices)))


def _early_list(key: str, settings: Sequence[Setting]) -> tuple[list[str], Setting]:
    """A list that decides how the other settings are read. A bad value is reported with the rest, later."""
    setting = next((setting for setting in reversed(settings) if setting.key == key), Setting(key, [], key))
    names = read_value(setting, list[str], Report())
    return ([] if names is ... else names), setting


def _with_outside_extensions(
    built_in: Sequence[type[Options]], settings: Sequence[Setting], report: Report
) -> list[type[Options]]:
    extensions = [group for group in built_in if group not in CORE_GROUPS.values()]
    names, setting = _early_list("job.extensions", settings)
    problems_before = len(report.problems)
    for name in names:
        try:
            if (extension := import_extension(name)) not in extensions:
                declared_options([*extensions, extension])
                extensions.append(extension)
        except UserError as error:
            report.refuse(setting, str(error))
    if len(report.problems) > problems_before:
        raise report.as_error()  # without the extension, each of its keys would be reported as unknown
    return extensions


def _validate(
    group: type[Options], values: Mapping[str, Any], chosen: Mapping[str, Setting], report: Report
) -> Options:
    """The group's options, with the default in place of each value that is reported."""
    own = {key: values[key] for key in options_of(group) if key in values}
    while True:
        try:
            return group.model_validate(own)
        except ValidationError as error:
            problem = error.errors()[0]
        key = str(problem["loc"][0]) if problem["loc"] else group.__name__
        message = problem["msg"].replace("Input should", "must").removeprefix("Value error, ")
        if key not in own:
            report.add(f"{key}: {'must be set' if problem['type'] == 'missing' else message}")
            raise report.as_error()
        value = show(own.pop(key))
        if len(problem["loc"]) > 2:  # within a list of tables
            number, name = int(problem["loc"][1]) + 1, problem["loc"][2]
            message = "must be set" if problem["type"] == "missing" else f"{message}, not {show(problem['input'])}"
            message = f"in table {number}, {name} {message}"
        report.drop(chosen[key], f"{message}, not {value}" if message.startswith("must") else message)


def _review(config: Config, chosen: Mapping[str, Setting], report: Report) -> None:
    for review in (pkgutil.resolve_name(_REVIEW_FLAVOR), *(group.review for group in config.groups)):
        for finding in review(config):
            if isinstance(finding, Notice):
                report.notices.append(finding)
            # A review that saw a default in place of a bad value may object to something the user never wrote.
            elif not any(key in f"{finding.key} {finding.message}" for key in report.invalid_keys):
                report.refuse(chosen.get(finding.key) or Setting(finding.key, None, finding.key), finding.message)
