"""The switch by which the data's parts once told checkpoint format 1's reader from the later one."""

from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.readers import Format1Purpose
from torchtitan_ext.data.storage.selection import Purpose


def names_first_reader(options: DataOptions) -> bool:
    return options.reader_version == 1


def is_first_purpose(purpose: Purpose) -> bool:
    return isinstance(purpose, Format1Purpose)
