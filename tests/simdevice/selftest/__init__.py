"""Cases that test the device. All of a module's run in one launch, for test_simdevice.py to report."""

import importlib
import os
import traceback
from pathlib import Path


def run_cases(module_name: str, folder: Path) -> dict[str, str | None]:
    """Each case's traceback, or None if it passed. They run in `folder`."""
    os.chdir(folder)
    outcomes: dict[str, str | None] = {}
    for name, case in importlib.import_module(module_name).CASES.items():
        try:
            case()
            outcomes[name] = None
        except BaseException:  # pytest's failures are not Exceptions
            outcomes[name] = traceback.format_exc()
    return outcomes
