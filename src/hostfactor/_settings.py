"""The settings of a fit, with their defaults and validation. The estimators and the command line share them.

The estimators' docstrings describe each setting.
"""

import math
import numbers
import os
import re
import reprlib
import zlib
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from hostfactor._errors import InputError
from hostfactor._formatting import format_count, format_items

CHOICES = {
    "prior": ("horseshoe", "ibp"),
    "inference": ("vb", "online", "gibbs"),
    "device": ("cpu", "cuda"),
    "head": ("logistic", "probit", "svm"),
    "scale": ("auto", "counts", "linear", "log", "ct", "fractions", "shares"),
    "likelihood": ("auto", "gaussian", "rank"),
    "select_by": ("variance", "intensity"),
    "joint": (True, False),
    "direct_genes": (True, False),
    "nonlinear": (True, False),
    "tree": (True, False),
    "gene_selection": ("fixed", "sampled", "off"),
    "buffet_sampler": ("collapsed", "sticks"),
}
# The inclusive range of each integer setting.
INTEGER_RANGES = {
    "max_factors": (1, 1000),
    "n_factors": (1, 1000),
    "n_initial_factors": (1, 1000),
    "max_genes": (1, math.inf),
    "panel_size": (3, 500),
    "max_iter": (1, math.inf),
    "batch_size": (2, math.inf),
    "n_epochs": (1, math.inf),
    "n_burnin": (0, math.inf),
    "n_draws": (1, math.inf),
    "n_chains": (1, 1000),
    "n_jobs": (1, math.inf),
    "random_state": (0, math.inf),
}
# Real-valued settings are positive and have these upper bounds. Above a TPBN shape of 12, the prior's tail underflows.
UPPER_BOUNDS = {"sensitivity": 1, "specificity": 1, "tpbn_a": 12, "tpbn_b": 12, "step_decay": 1, "likelihood_power": 1}
DEFAULT_UPPER_BOUND = 1e12
# What each string or path setting must be, for error messages.
LOCATION_SETTINGS = {"checkpoint": "the path of a directory", "scheduler": "an address"}

# The values of `atlas` that request nothing. With "auto", a variational fit of blood uses the bundled atlas.
IMPLICIT_ATLASES = ("auto", None)

# These settings constrain the genes of a panel. Each is a collection of names, or one string of comma-separated names.
PANEL_GENE_SETTINGS = ("panel_include", "panel_exclude", "panel_candidates", "reference_genes")
type GeneList = Collection[Any] | None

# These settings accept a mapping from view name to value. A view that the mapping omits has the default.
PER_VIEW_SETTINGS = ("scale", "likelihood", "max_genes")
# These settings never change the result.
EXECUTION_SETTINGS = ("n_jobs", "checkpoint", "scheduler", "device")
# A model does not record these. The gene symbols belong to the data, as the gene names do.
UNRECORDED_SETTINGS = (*EXECUTION_SETTINGS, "gene_symbols")
GIBBS_SETTINGS = ("n_burnin", "n_draws", "n_chains", "n_jobs", "checkpoint")
ONLINE_SETTINGS = ("batch_size", "n_epochs", "step_delay", "step_decay")
# The settings that only one prior uses. Under the other prior they must keep their defaults.
PRIOR_SETTINGS = {
    "horseshoe": (
        *("n_factors", "panel_size", "max_iter", "tol"),
        *("tpbn_a", "tpbn_b", "shrinkage", "mgp_a1", "mgp_a2", "noise_shape", "noise_rate"),
    ),
    "ibp": (
        *("tree", "gene_selection", "selection_a", "n_initial_factors"),
        *("buffet_sampler", "buffet_beta", "likelihood_power"),
    ),
}

# The values that Gibbs sampling uses for settings that are None.
GIBBS_DEFAULTS = {"n_burnin": 300, "n_chains": 4}
# If `n_draws` is None, convergence is first checked after INITIAL_DRAWS, and sampling stops at MAX_DRAWS.
INITIAL_DRAWS = 500
MAX_DRAWS = 3000


# These classes only store their arguments, so that scikit-learn estimators can inherit from them.
@dataclass(kw_only=True, eq=False, repr=False)
class Hyperparameters:
    """The constants of the priors. Gamma distributions are parameterized by shape and rate."""

    tpbn_a: float = 0.5
    tpbn_b: float = 0.5
    shrinkage: float | None = None
    mgp_a1: float = 2.1
    mgp_a2: float = 3.1
    noise_shape: float = 2.0
    noise_rate: float = 1.0
    buffet_beta: float | None = None
    likelihood_power: float | None = None
    selection_a: float | None = None
    n_initial_factors: int | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class FactorSettings(Hyperparameters):
    """The settings of an unsupervised fit."""

    prior: str = "horseshoe"
    inference: str = "vb"
    atlas: Any = "auto"
    prior_sets: Any = None
    gene_symbols: Any = None
    max_factors: int = 200
    n_factors: int | None = None
    tree: bool = False
    gene_selection: str = "fixed"
    buffet_sampler: str = "collapsed"
    scale: str | Mapping[str, str] = "auto"
    likelihood: str | Mapping[str, str] = "auto"
    max_genes: int | Mapping[str, int | None] | None = 6000
    select_by: str = "variance"
    max_iter: int = 500
    tol: float = 5e-4
    batch_size: int | None = None
    n_epochs: int | None = None
    step_delay: float | None = None
    step_decay: float | None = None
    n_burnin: int | None = None
    n_draws: int | None = None
    n_chains: int | None = None
    n_jobs: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    scheduler: str | None = None
    device: str = "cpu"
    random_state: Any = 0


@dataclass(kw_only=True, eq=False, repr=False)
class OutcomeSettings(FactorSettings):
    """The settings of a supervised fit with any outcome type."""

    joint: bool = True
    direct_genes: bool = True
    nonlinear: bool = False
    panel_size: int | None = None
    panel_include: GeneList = None
    panel_exclude: GeneList = None
    panel_candidates: GeneList = None
    reference_genes: GeneList = None


@dataclass(kw_only=True, eq=False, repr=False)
class Settings(OutcomeSettings):
    """All settings, including those that apply only to classification."""

    head: str = "logistic"
    positive: Any = None
    sensitivity: float | None = None
    specificity: float | None = None


def uses_gibbs(settings: FactorSettings) -> bool:
    """Return whether the fit uses Gibbs sampling, which the IBP prior implies."""
    return settings.inference == "gibbs" or settings.prior == "ibp"


def validate_settings(settings: Settings) -> None:
    """Raise an `InputError` if a setting is out of range, or does not apply to the chosen prior or inference method."""
    for name, value in _get_values(settings).items():
        if name in PER_VIEW_SETTINGS and isinstance(value, Mapping):
            for view_value in value.values():
                _validate_value(name, view_value)
        else:
            _validate_value(name, value)
    if settings.sensitivity and settings.specificity:
        raise InputError(
            "sensitivity and specificity are mutually exclusive; "
            f"got sensitivity={settings.sensitivity}, specificity={settings.specificity}."
        )
    _validate_panel_settings(settings)
    _validate_prior_settings(settings)
    _validate_prior_knowledge_settings(settings)
    _validate_inference_settings(settings)


def resolve_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that determine the result as built-in values, with the sampler's defaults filled in."""
    values = _get_values(settings)
    if uses_gibbs(settings):
        values |= {name: default for name, default in GIBBS_DEFAULTS.items() if values[name] is None}
        values["inference"] = "gibbs"
    values |= _describe_prior_knowledge(settings)
    values |= {name: list_genes(values[name]) or None for name in PANEL_GENE_SETTINGS}
    return {name: _convert_to_builtin(value) for name, value in values.items() if name not in UNRECORDED_SETTINGS}


def list_genes(value: GeneList) -> list[str]:
    """Convert the value of one of the `PANEL_GENE_SETTINGS` to a sorted list of unique names."""
    if value is None:
        return []
    names = re.split(r"[,;]", value) if isinstance(value, str) else value
    return sorted({str(name).strip() for name in names} - {""})


def get_view_value(name: str, value: Any, view_name: str) -> Any:
    """Return the value for one view of the per-view setting `name`."""
    if isinstance(value, Mapping):
        return value.get(view_name, getattr(Settings, name))
    return value


def get_view_settings(settings: Settings, view_name: str) -> Settings:
    """Return `settings` with each per-view setting replaced by its value for one view."""
    view_values = {name: get_view_value(name, getattr(settings, name), view_name) for name in PER_VIEW_SETTINGS}
    return replace(settings, **view_values)


def validate_view_names(name: str, value: Any, view_names: list[str]) -> None:
    """Raise an `InputError` if the per-view setting `name` has a key that is not in `view_names`."""
    if not isinstance(value, Mapping):
        return
    unknown_names = [view_name for view_name in value if view_name not in view_names]
    if unknown_names:
        raise InputError(
            f"{name} names the view {format_items(unknown_names)}, but the views are {format_items(view_names, 20)}."
        )


def make_ibp_inference_error(inference: str) -> InputError:
    """Create the error for combining the IBP prior with an inference method other than Gibbs sampling."""
    return InputError(f"The 'ibp' prior is fitted by Gibbs sampling; got inference={inference!r}. Omit inference.")


def _get_values(settings: Settings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(Settings)}


def _find_non_default(settings: Settings, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(settings, name) != getattr(Settings, name)]


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {view_name: _convert_to_builtin(view_value) for view_name, view_value in value.items()}
    return value.item() if hasattr(value, "item") else value


def _validate_value(name: str, value: Any) -> None:
    is_optional = getattr(Settings, name) is None or name == "max_genes"
    if value is None and is_optional:
        return
    if name == "positive":  # Any label is valid here. The classifier matches it to the classes.
        return
    if name in ("atlas", "prior_sets"):  # See `_validate_prior_knowledge_settings` and `load_atlas`.
        return
    if name in CHOICES:
        is_valid = isinstance(value, Hashable) and value in CHOICES[name]
        expected = f"one of {format_items(CHOICES[name], limit=len(CHOICES[name]))}"
    elif name in PANEL_GENE_SETTINGS:
        is_valid = isinstance(value, Collection) and (name != "panel_candidates" or bool(list_genes(value)))
        expected = "a list of genes"
    elif name == "gene_symbols":
        is_valid = isinstance(value, Mapping)
        expected = "a dict or a Series from gene ids to symbols"
    elif name in LOCATION_SETTINGS:
        is_valid = isinstance(value, str | os.PathLike)
        expected = LOCATION_SETTINGS[name]
    elif name in INTEGER_RANGES:
        lower, upper = INTEGER_RANGES[name]
        is_valid = isinstance(value, numbers.Integral) and lower <= int(value) <= upper
        expected = f"an integer of at least {lower}" if upper == math.inf else f"an integer from {lower} to {upper}"
    else:
        upper = UPPER_BOUNDS.get(name, DEFAULT_UPPER_BOUND)
        is_valid = isinstance(value, numbers.Real) and 0 < float(value) <= upper
        expected = f"above 0 and at most {upper:g}"
    if not is_valid:
        raise InputError(f"{name} must be {expected}; got {reprlib.repr(value)}.")


def _describe_prior_knowledge(settings: Settings) -> dict[str, str | None]:
    """Describe the atlas and the prior sets in a few words each, because a model does not keep a copy of them."""
    atlas = settings.atlas
    if _requests_atlas(settings) and not (isinstance(atlas, str) and atlas == "blood"):
        atlas = f"<the file {Path(atlas).name}>" if isinstance(atlas, str | os.PathLike) else "<a fitted model>"
    if settings.prior_sets is None:
        return {"atlas": atlas}
    contents = sorted((str(name), sorted(map(str, genes))) for name, genes in settings.prior_sets.items())
    checksum = zlib.crc32(repr(contents).encode())
    return {"atlas": atlas, "prior_sets": f"<{format_count(len(contents), 'gene set')}, CRC-32 {checksum:08x}>"}


def is_placeholder(value: Any) -> bool:
    """Return whether `value` is what a saved model records in place of its atlas or prior sets."""
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def _requests_atlas(settings: Settings) -> bool:
    return not (isinstance(settings.atlas, str | None) and settings.atlas in IMPLICIT_ATLASES)


def _validate_prior_knowledge_settings(settings: Settings) -> None:
    for name in ("atlas", "prior_sets"):
        if is_placeholder(value := getattr(settings, name)):
            raise InputError(f"A saved model keeps only a description of its {name}, {value}. Set {name} to refit it.")
    gene_sets = settings.prior_sets
    if gene_sets is not None and not (isinstance(gene_sets, Mapping) and gene_sets):
        raise InputError(
            "prior_sets must be the path of a GMT file, or a dict from names to lists of genes; "
            f"got {reprlib.repr(gene_sets)}."
        )
    for name, genes in (gene_sets or {}).items():
        if isinstance(genes, str) or not isinstance(genes, Collection):
            raise InputError(f"In prior_sets, the set {name!r} must be a list of genes; got {reprlib.repr(genes)}.")
    requests_atlas = _requests_atlas(settings)
    if uses_gibbs(settings) and (requests_atlas or gene_sets):
        name = "atlas" if requests_atlas else "prior_sets"
        cause = "prior='ibp', which is fitted by Gibbs sampling" if settings.prior == "ibp" else "inference='gibbs'"
        raise InputError(
            f"Only variational inference uses {name}; got {cause}. Omit {name}, or use the 'horseshoe' prior with "
            "inference 'vb' or 'online'."
        )


def _validate_panel_settings(settings: Settings) -> None:
    given_names = [name for name in PANEL_GENE_SETTINGS if list_genes(getattr(settings, name))]
    if given_names and settings.panel_size is None:
        raise InputError(f"Only a panel uses {format_items(given_names)}. Set panel_size, or omit that setting.")


def _validate_prior_settings(settings: Settings) -> None:
    for prior, names in PRIOR_SETTINGS.items():
        given_names = _find_non_default(settings, names)
        if given_names and prior != settings.prior:
            raise InputError(
                f"Only the {prior!r} prior uses {format_items(given_names)}; got prior={settings.prior!r}. "
                f"Set prior to {prior!r}, or omit that setting."
            )
    if settings.prior == "ibp" and settings.inference == "online":
        raise make_ibp_inference_error(settings.inference)
    if settings.gene_selection == "off" and settings.selection_a is not None:
        raise InputError("selection_a has no effect with gene_selection='off'. Omit one of them.")


def _validate_inference_settings(settings: Settings) -> None:
    if uses_gibbs(settings) and settings.panel_size is not None:
        raise InputError("panel_size needs inference 'vb', because a panel has no factors to sample.")
    if (settings.n_initial_factors or 0) > settings.max_factors:
        raise InputError(
            f"n_initial_factors must be at most max_factors={settings.max_factors}; got {settings.n_initial_factors}."
        )
    gibbs_names = _find_non_default(settings, GIBBS_SETTINGS)
    if gibbs_names and not uses_gibbs(settings):
        raise InputError(
            f"Only Gibbs sampling uses {format_items(gibbs_names)}; got inference={settings.inference!r}. "
            "Set inference to 'gibbs', or omit that setting."
        )
    online_names = _find_non_default(settings, ONLINE_SETTINGS)
    if online_names and settings.inference != "online":
        raise InputError(
            f"Only online inference uses {format_items(online_names)}; got inference={settings.inference!r}. "
            "Set inference to 'online', or omit that setting."
        )
