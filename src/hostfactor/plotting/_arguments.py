"""Conversion and validation of the arguments that the public plot functions share."""

import weakref
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._data.dataset import Dataset
from hostfactor._data.metadata import CLASSES, CONTINUOUS, MetadataColumn
from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items
from hostfactor._model.fitted_model import FittedModel
from hostfactor._outcomes import OrdinalOutcome, parse_ordinal_column
from hostfactor._outcomes.categorical import MAX_ORDINAL_CLASSES
from hostfactor._plotting.chart import PALETTE, Chart
from hostfactor.interpretation import Networks, find_networks
from hostfactor.interpretation._arguments import get_fitted_model
from hostfactor.interpretation._associations import parse_outcomes
from hostfactor.plotting._names import NamedModel

# A network's number from 1, its column name such as "factor_1", or its name.
FactorKey = int | str

# The default networks by the id of their model, because naming them takes much longer than drawing a chart.
_networks_by_model_id: dict[int, Networks] = {}


def name_model(model: Any, networks: Networks | None) -> NamedModel:
    """Pair `model` with `networks`, which default to those of `find_networks`."""
    fitted_model = get_fitted_model(model)
    if networks is None:
        key = id(fitted_model)
        if key not in _networks_by_model_id:
            _networks_by_model_id[key] = find_networks(model)
            weakref.finalize(fitted_model, _networks_by_model_id.pop, key)
        networks = _networks_by_model_id[key]
    elif not _are_networks_of_model(networks, fitted_model):
        raise InputError("networks belong to another model. Pass find_networks(model), or omit them.")
    return NamedModel(model=fitted_model, networks=networks)


def _are_networks_of_model(networks: Networks, model: FittedModel) -> bool:
    """Compare the explained variances too, because two fits often have equally many factors and genes."""
    if len(networks.summary) != model.n_factors or len(networks.symbols) != len(model.modeled_genes):
        return False
    return np.allclose(networks.summary["variance_explained"], model.factors.variance_explained, rtol=1e-3)


def require_networks(model: FittedModel) -> None:
    if not model.n_factors:
        raise InputError(f"The model has no networks to plot{', because it is a panel' if model.is_panel else ''}.")


def find_factor(named: NamedModel, key: FactorKey) -> int:
    """Return the index of the network that `key` denotes."""
    require_networks(named.model)
    n_factors = named.model.n_factors
    if isinstance(key, Integral) and 1 <= int(key) <= n_factors:
        return int(key) - 1
    for names in (named.model.factors.names, named.networks.summary["name"].tolist()):
        if key in names:
            return names.index(str(key))
    raise InputError(
        f"factor must be a number from 1 to {n_factors}, or a network's name; got {key!r}. The model has "
        f"{format_count(n_factors, 'network')}, which find_networks(model).summary lists."
    )


def find_factors(named: NamedModel, keys: FactorKey | Sequence[FactorKey]) -> list[int]:
    keys = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not keys:
        raise InputError("factors must name at least one network.")
    return [find_factor(named, key) for key in keys]


def select_factors(named: NamedModel, keys: FactorKey | Sequence[FactorKey] | None) -> list[int]:
    """Return the indices of `keys`, or by default those of the largest networks that replicate."""
    require_networks(named.model)
    return named.select_overview_factors([]) if keys is None else find_factors(named, keys)


def find_name(names: Sequence[str], name: Any, parameter: str) -> int:
    """Return the index of `name`, or 0 if it is None. `parameter` is the argument's name, for the error message."""
    if not names:
        raise InputError(f"There is no {parameter} to plot.")
    if name is not None and str(name) not in names:
        raise InputError(f"{parameter} must be one of {format_items(names, 20)}; got {name!r}.")
    return 0 if name is None else list(names).index(str(name))


def require_chart(chart: Chart | None, reason: str) -> Chart:
    if chart is None:
        raise InputError(f"There is nothing to plot, because {reason}.")
    return chart


def convert_samples(model: FittedModel, X: Any, covariates: Any, cohorts: Any) -> Dataset:
    """Convert the expression values, and the columns that scoring reads."""
    # This module imports scikit-learn, which `hostfactor report` does not need.
    from hostfactor.estimators import _inputs

    variables = _inputs.convert_variables(X, covariates)
    return _inputs.convert_model_dataset(model, X, variables=variables, cohorts=cohorts)


def convert_column(model: FittedModel, dataset: Dataset, X: Any, values: Any, parameter: str) -> MetadataColumn | None:
    """Parse one value per sample, the name of a column of `X.obs`, or a table of a time and an event."""
    from hostfactor.estimators import _inputs

    if values is None:
        return None
    if isinstance(values, str):
        obs = getattr(X, "obs", pd.DataFrame())
        if values not in obs:
            raise InputError(
                f"{parameter}={values!r} is not a column of X.obs. Pass the values, such as metadata[{values!r}]."
            )
        values = obs[values]
    dtype = getattr(values, "dtype", None)
    if np.ndim(values) > 1 or getattr(dtype, "names", None):
        column = parse_outcomes(model, values, X)[0]
    else:
        name, cells = next(iter(_inputs.convert_columns(values, X, parameter).items()))
        outcome = next((outcome for outcome in model.outcomes if outcome.column_names == [name]), None)
        if isinstance(outcome, OrdinalOutcome):
            column = outcome.parse_labels({name: cells})
        elif isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and len(dtype.categories) <= MAX_ORDINAL_CLASSES:
            column = parse_ordinal_column(name, cells, dtype.categories.tolist())
        elif isinstance(dtype, pd.CategoricalDtype):
            column = MetadataColumn.from_values(name, cells, CLASSES)
        else:
            column = MetadataColumn.from_values_lenient(name, cells)
            # Whole numbers, such as days, are easier to read from a gradient than from many colors.
            if (
                parameter == "color"
                and len(column.levels) >= len(PALETTE)
                and pd.api.types.is_numeric_dtype(pd.Series(cells))
            ):
                column = MetadataColumn.from_values(name, cells, CONTINUOUS)
    column.validate_length(dataset.n_samples)
    if not column.observed_mask.any():
        raise InputError(f"{parameter} has no value for any sample of X.")
    return column
