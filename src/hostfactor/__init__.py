"""Find the gene networks behind a phenotype, and predict it in new patients.

The public API is what `__all__` lists here and in `hostfactor.interpretation`, `hostfactor.plotting`,
`hostfactor.report` and `hostfactor.bundled`. Packages and modules with a leading underscore are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hostfactor._errors import InputError
    from hostfactor._evaluation.cross_validation import cross_validate
    from hostfactor._evaluation.external import validate
    from hostfactor.estimators import (
        FactorClassifier,
        FactorModel,
        FactorOrdinal,
        FactorRegressor,
        FactorSurvival,
        load,
    )
    from hostfactor.interpretation._anndata import annotate
    from hostfactor.interpretation._associations import compute_associations
    from hostfactor.interpretation._cell_types import score_cell_types
    from hostfactor.interpretation._comparison import compare_networks

__version__ = "0.2.0"
__all__ = [
    "FactorClassifier",
    "FactorModel",
    "FactorOrdinal",
    "FactorRegressor",
    "FactorSurvival",
    "InputError",
    "annotate",
    "compare_networks",
    "compute_associations",
    "cross_validate",
    "load",
    "score_cell_types",
    "validate",
]

_PUBLIC_PACKAGES = ("bundled", "interpretation", "plotting", "report")
# The module that defines each public name, if it is not `estimators`.
_DEFINING_MODULES = {
    "InputError": "_errors",
    "annotate": "interpretation._anndata",
    "compare_networks": "interpretation._comparison",
    "compute_associations": "interpretation._associations",
    "cross_validate": "_evaluation.cross_validation",
    "score_cell_types": "interpretation._cell_types",
    "validate": "_evaluation.external",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts without importing scikit-learn."""
    if name in _PUBLIC_PACKAGES:
        return import_module(f"hostfactor.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'hostfactor' has no attribute {name!r}")
    module = import_module(f"hostfactor.{_DEFINING_MODULES.get(name, 'estimators')}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
