"""The options that become the settings of a fit, and the parsing of their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from hostfactor._errors import InputError
from hostfactor._formatting import format_items
from hostfactor._settings import (
    CHOICES,
    GIBBS_DEFAULTS,
    INTEGER_RANGES,
    PANEL_GENE_SETTINGS,
    PER_VIEW_SETTINGS,
    Hyperparameters,
    Settings,
    list_genes,
    make_ibp_inference_error,
    validate_settings,
)
from hostfactor.cli._declarations import Panel, Paths, Strings, declare_flag, declare_option

_DEFAULTS = Settings()
_PER_VIEW_HELP = "VIEW=VALUE applies to one view."
_SCALE_HELP = f"The scale of the values: {', '.join(str(scale) for scale in CHOICES['scale'])}. {_PER_VIEW_HELP}"
ScaleOption = Annotated[Strings, declare_option(Panel.INPUT_FORMAT, "KIND +", _SCALE_HELP)]


def _declare_gene_list(description: str) -> Any:
    return declare_option(Panel.CLINICAL_TEST, "GENE,... +", description)


def _format_choices(setting: str) -> str:
    return "|".join(str(choice) for choice in CHOICES[setting])


@dataclass(kw_only=True)
class ModelOptions:
    """The options that become the settings of a fit."""

    panel_size: Annotated[
        int | None,
        declare_option(Panel.CLINICAL_TEST, "N", "Fit a panel: a model without factors that needs at most N genes."),
    ] = None
    panel_include: Annotated[
        Strings,
        _declare_gene_list(
            "The genes that the panel must include. This and the next three options also accept a file of genes."
        ),
    ] = None
    panel_exclude: Annotated[Strings, _declare_gene_list("The genes that the panel must not include.")] = None
    panel_candidates: Annotated[Strings, _declare_gene_list("The only genes from which the panel is selected.")] = None
    reference_genes: Annotated[
        Strings,
        _declare_gene_list("The genes by which the panel normalizes each sample. By default, they are selected."),
    ] = None
    sensitivity: Annotated[
        float | None,
        declare_option(
            Panel.CLINICAL_TEST,
            "P",
            "Set the decision threshold so that the cross-validated sensitivity is P, such as 0.9.",
        ),
    ] = None
    specificity: Annotated[
        float | None,
        declare_option(
            Panel.CLINICAL_TEST, "P", "Set the decision threshold so that the cross-validated specificity is P."
        ),
    ] = None

    scale: ScaleOption = None

    nonlinear: Annotated[
        bool,
        declare_flag(Panel.MODEL_STRUCTURE, "--nonlinear", "Allow nonlinear effects and interactions of the factors."),
    ] = _DEFAULTS.nonlinear
    likelihood: Annotated[
        Strings,
        declare_option(
            Panel.MODEL,
            f"{_format_choices('likelihood')} +",
            f"The observation model. rank uses only the order of each feature's values. {_PER_VIEW_HELP}",
        ),
    ] = None
    max_genes: Annotated[
        Strings,
        declare_option(
            Panel.MODEL,
            "N +",
            f"The number of genes to model, or 0 for all. {_PER_VIEW_HELP}",
            show_default=str(_DEFAULTS.max_genes),
        ),
    ] = None
    select_by: Annotated[
        str,
        declare_option(Panel.MODEL, _format_choices("select_by"), "The criterion by which those genes are selected."),
    ] = _DEFAULTS.select_by
    atlas: Annotated[
        str | None,
        declare_option(
            Panel.MODEL,
            "blood|none|MODEL",
            "The known networks that serve as the prior of the loadings. By default, the bundled blood atlas is "
            "used if the data are from blood.",
        ),
    ] = None
    prior_sets: Annotated[
        Paths,
        declare_option(
            Panel.MODEL,
            "FILE +",
            "Gene sets that serve as the prior of the loadings, as a GMT file or as an OBO file with its GAF file.",
        ),
    ] = None
    max_factors: Annotated[int, declare_option(Panel.MODEL, "N", "The maximum number of factors.")] = (
        _DEFAULTS.max_factors
    )
    n_factors: Annotated[
        int | None, declare_option(Panel.MODEL, "N", "Fit exactly N factors. By default, the number is learned.")
    ] = None
    head: Annotated[
        str, declare_option(Panel.MODEL, _format_choices("head"), "The likelihood of a categorical outcome.")
    ] = _DEFAULTS.head
    prior: Annotated[
        str,
        declare_option(
            Panel.MODEL,
            _format_choices("prior"),
            "The prior of the loadings. ibp is the Indian buffet process, which is fitted by Gibbs sampling.",
        ),
    ] = _DEFAULTS.prior
    inference: Annotated[
        str | None,
        declare_option(
            Panel.MODEL,
            _format_choices("inference"),
            "The inference method: variational Bayes (the default), stochastic variational inference for very "
            "many samples, or Gibbs sampling for credible intervals.",
        ),
    ] = None
    joint: Annotated[
        bool,
        declare_flag(
            Panel.MODEL_STRUCTURE,
            "--joint/--two-step",
            "Fit the factors with the outcomes (the default), or without them.",
        ),
    ] = _DEFAULTS.joint
    direct_genes: Annotated[
        bool,
        declare_flag(
            Panel.MODEL_STRUCTURE,
            "--direct-genes/--no-direct-genes",
            "Allow direct effects of genes on the outcomes (the default), or use only the factors.",
        ),
    ] = _DEFAULTS.direct_genes
    max_iter: Annotated[int, declare_option(Panel.MODEL, "N", "The maximum number of variational sweeps.")] = (
        _DEFAULTS.max_iter
    )
    hyperparameter: Annotated[
        Strings,
        declare_option(
            Panel.MODEL,
            "NAME=VALUE +",
            "Set a hyperparameter, such as tpbn_a=0.5. The names are those of the estimators' parameters.",
        ),
    ] = None
    seed: Annotated[int, declare_option(Panel.MODEL, "N", "The random seed of the fit and of the folds.")] = (
        _DEFAULTS.random_state
    )

    n_chains: Annotated[
        int | None,
        declare_option(Panel.GIBBS, "N", "The number of Markov chains.", show_default=str(GIBBS_DEFAULTS["n_chains"])),
    ] = None
    n_burnin: Annotated[
        int | None,
        declare_option(
            Panel.GIBBS, "N", "The number of burn-in sweeps per chain.", show_default=str(GIBBS_DEFAULTS["n_burnin"])
        ),
    ] = None
    n_draws: Annotated[
        int | None,
        declare_option(
            Panel.GIBBS,
            "N",
            "The number of sweeps per chain after the burn-in. By default, sampling continues until the chains "
            "converge.",
        ),
    ] = None

    tree: Annotated[bool, declare_flag(Panel.IBP, "--tree", "Learn a tree over the factors.")] = _DEFAULTS.tree
    gene_selection: Annotated[
        str,
        declare_option(
            Panel.IBP,
            _format_choices("gene_selection"),
            "Whether the prior fraction of the genes that are in any network is fixed or sampled. off includes "
            "every gene.",
        ),
    ] = _DEFAULTS.gene_selection
    buffet_sampler: Annotated[
        str,
        declare_option(
            Panel.IBP, _format_choices("buffet_sampler"), "The sampler of the loadings: collapsed or stick-breaking."
        ),
    ] = _DEFAULTS.buffet_sampler

    batch_size: Annotated[int | None, declare_option(Panel.ONLINE, "N", "The number of samples per minibatch.")] = None
    n_epochs: Annotated[int | None, declare_option(Panel.ONLINE, "N", "The number of passes over the samples.")] = None
    step_delay: Annotated[
        float | None,
        declare_option(Panel.ONLINE, "DELAY", "The delay in the size of step n, which is (DELAY + n)^-DECAY."),
    ] = None
    step_decay: Annotated[float | None, declare_option(Panel.ONLINE, "DECAY", "The exponent in the step size.")] = None

    scheduler: Annotated[
        str | None,
        declare_option(Panel.BACKEND, "ADDRESS", "The address of a Dask scheduler whose workers do the computation."),
    ] = None
    device: Annotated[
        str,
        declare_option(
            Panel.BACKEND,
            _format_choices("device"),
            "The device that computes the matrix products. cuda is an NVIDIA GPU.",
        ),
    ] = _DEFAULTS.device

    def parse_per_view_settings(self, view_names: Sequence[str]) -> dict[str, Any]:
        """Parse the settings that are complete only once the views are known."""
        return {name: parse_per_view_values(name, getattr(self, name), view_names) for name in PER_VIEW_SETTINGS}

    def to_settings(self) -> Settings:
        """Convert the options to validated settings, before the data are read."""
        if self.prior == "ibp" and self.inference == "vb":
            raise make_ibp_inference_error(self.inference)
        values: dict[str, Any] = vars(self) | self.parse_per_view_settings([])
        values["random_state"] = values.pop("seed")
        atlas = self.atlas or _DEFAULTS.atlas
        values["atlas"] = {"auto": "auto", "blood": "blood", "none": None}.get(atlas.lower(), atlas)
        if self.prior_sets:
            from hostfactor._io.prior_sets import read_prior_sets  # It imports NumPy, which --help does not need.

            values["prior_sets"] = read_prior_sets(self.prior_sets)
        if self.inference is None:
            values["inference"] = _DEFAULTS.inference
        values |= {name: _parse_gene_lists(values[name]) for name in PANEL_GENE_SETTINGS}
        for text in values.pop("hyperparameter") or []:
            name, value = _parse_hyperparameter(text)
            values[name] = value
        settings = Settings(**values)
        validate_settings(settings)
        return settings


def parse_per_view_values(setting: str, texts: Strings, view_names: Sequence[str]) -> Any:
    """Parse values of the forms VALUE, for all views, and VIEW=VALUE, into one value or a dict by view name."""
    values: dict[str, Any] = {}
    for text in texts or []:
        view_name, _, value = (part.strip() for part in text.rpartition("="))
        values[view_name] = _parse_max_genes(value) if setting == "max_genes" else value
    if "" not in values:
        return values or getattr(_DEFAULTS, setting)
    shared_value = values.pop("")
    if not values:
        return shared_value
    return dict.fromkeys(view_names, shared_value) | values


def _parse_gene_lists(texts: Strings) -> list[str] | None:
    """Parse values that are either comma-separated genes, or the path of a file of genes."""
    if not texts:
        return None
    from hostfactor._io.gene_lists import read_gene_list  # It imports NumPy, which --help does not need.

    return [
        gene for text in texts for gene in (read_gene_list(Path(text)) if Path(text).is_file() else list_genes(text))
    ]


def _parse_max_genes(text: str) -> int | None:
    if not text.isdecimal():
        raise InputError(f"--max-genes must be an integer of at least 0; got {text!r}.")
    return int(text) or None


def _parse_hyperparameter(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    valid_names = vars(Hyperparameters())
    if name not in valid_names:
        raise InputError(f"--hyperparameter {text!r}: the name must be one of {format_items(valid_names, 20)}.")
    try:
        return name, int(value) if value.isdecimal() and name in INTEGER_RANGES else float(value)
    except ValueError:
        raise InputError(f"--hyperparameter {text!r}: the value must be a number.") from None
