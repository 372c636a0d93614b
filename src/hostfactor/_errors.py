"""The exception for invalid input, warnings attributed to the caller, and imports of optional dependencies."""

import importlib
import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


class InputError(ValueError):
    """The data or a setting is invalid. The message names the location, the value and the cause."""


def emit_warning(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first stack frame outside hostfactor and scikit-learn."""
    specs = [find_spec(package) for package in ("hostfactor", "sklearn")]
    prefixes = tuple(f"{Path(spec.origin).parent}{os.sep}" for spec in specs if spec and spec.origin)
    warnings.warn(message, category, skip_file_prefixes=prefixes)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an `InputError` that says how to install it.

    Parameters
    ----------
    module : str
        The module to import.
    extra : str
        The extra of hostfactor that installs the module.
    purpose : str
        What needs the module, as the subject of a sentence, such as "Saving a figure".
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        remedy = f"In hostfactor's source directory, run: pip install '.[{extra}]'"
        if isinstance(error, ModuleNotFoundError) and error.name in (package, module):
            raise InputError(f"{purpose} needs the package {package}. {remedy}") from error
        raise InputError(
            f"{purpose} needs the package {package}, which is installed but cannot be imported ({error}). {remedy}"
        ) from error
