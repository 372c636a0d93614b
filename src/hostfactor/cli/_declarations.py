"""The declaration of options to Typer: their help panels, and dataclasses of options as parameters of a command.

A metavar that ends in + marks an option that may be repeated.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import typer

Strings = list[str] | None
Paths = list[Path] | None

REPEATED_OPTIONS_EPILOG = "An option that is marked with + may be given several times."


class Panel(StrEnum):
    """The panels of --help, in the order in which they are shown: the most common options first."""

    FILES = "Files"
    OUTCOMES = "Outcomes"
    SAMPLES = "Samples and clinical variables"
    CROSS_VALIDATION = "Cross-validation"
    COMPARISON = "Published signatures"
    ALIGNMENT = "Alignment to another platform"
    CLINICAL_TEST = "Panels and decision thresholds"
    ADDITIONAL_OUTPUT = "Additional output"
    INPUT_FORMAT = "Input format (detected by default)"
    ANNOTATION = "Network annotation"
    MODEL = "Model (the defaults need no tuning)"
    # In the panel above, the two columns of these flags would truncate the options in an 80-column terminal.
    MODEL_STRUCTURE = "Model structure"
    GIBBS = "With --inference gibbs or --prior ibp"
    IBP = "With --prior ibp"
    ONLINE = "With --inference online"
    BACKEND = "Backend"


def declare_option(panel: Panel, metavar: str, description: str, **keywords: Any) -> Any:
    """Declare an option that takes a value."""
    return typer.Option(metavar=metavar, description=description, rich_help_panel=panel, **keywords)


def declare_flag(panel: Panel, name: str, description: str) -> Any:
    """Declare a boolean option."""
    # The empty metavar hides Typer's "<bool>", which would suggest that the flag takes a value.
    return typer.Option(name, metavar="", description=description, rich_help_panel=panel, show_default=False)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Present each field of the command's dataclass parameters to Typer as a separate option.

    Typer shows help panels in the order of the parameters, so these are sorted by panel.
    """
    group_types: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            group_types[name] = parameter.annotation
            parameters += inspect.signature(group_types[name]).parameters.values()
        else:
            parameters.append(parameter)
    parameters.sort(key=_get_panel_index)

    @functools.wraps(command)
    def call_with_groups(**values: Any) -> None:
        for name, group_type in group_types.items():
            field_values = {field: values.pop(field) for field in inspect.signature(group_type).parameters}
            values[name] = group_type(**field_values)
        command(**values)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
    call_with_groups.__signature__ = signature  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_with_groups


def _get_panel_index(parameter: inspect.Parameter) -> int:
    """Return the position of a parameter's help panel, or -1 for a positional argument."""
    (declaration,) = parameter.annotation.__metadata__
    panel = declaration.rich_help_panel
    return -1 if panel is None else list(Panel).index(panel)
