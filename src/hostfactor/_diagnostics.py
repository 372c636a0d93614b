"""Structured messages about what was done to the data, and about why a result may be poor."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any


class Severity(StrEnum):
    """How much attention a diagnostic needs."""

    INFO = "info"  # A decision or transformation that was applied to the data.
    WARNING = "warning"  # A reason why the result may be unreliable.


@dataclass(frozen=True)
class Diagnostic:
    """A finding that is reported to the user.

    Attributes
    ----------
    code : str
        A snake_case identifier of the kind of finding. Code branches on this, and never on `message`.
    severity : Severity
    message : str
        One or more sentences for the user.
    values : dict
        The quantities that the message reports. They are saved with a model, so they must be JSON-serializable.
    """

    code: str
    severity: Severity
    message: str
    values: dict[str, Any] = field(default_factory=dict, hash=False)

    def add_prefix(self, prefix: str) -> Diagnostic:
        """Return a copy whose message starts with `prefix`, such as the name of a view."""
        return replace(self, message=prefix + self.message)


def make_info(code: str, message: str, /, **values: Any) -> Diagnostic:
    """Create a diagnostic that records a decision or transformation."""
    return Diagnostic(code, Severity.INFO, message, _convert_to_builtins(values))


def make_warning(code: str, message: str, /, **values: Any) -> Diagnostic:
    """Create a diagnostic that warns of an unreliable result."""
    return Diagnostic(code, Severity.WARNING, message, _convert_to_builtins(values))


def get_messages(diagnostics: Iterable[Diagnostic], severity: Severity | None = None) -> list[str]:
    """Return the messages of the diagnostics that have `severity`, or of all diagnostics if it is None."""
    return [diagnostic.message for diagnostic in diagnostics if severity in (None, diagnostic.severity)]


def _convert_to_builtins(values: dict[str, Any]) -> dict[str, Any]:
    """Replace NumPy scalars and arrays by Python numbers and lists."""
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
