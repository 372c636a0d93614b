"""Migrations of model files from earlier format versions. No other module knows their keys or trace names.

Each step converts the JSON header of one version to that of the next, and may add entries to the archive's `arrays`.
The steps spell out the keys of both versions, so that they do not change when the model's classes do.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hostfactor._data.numbers import select_codes_outside

Header = dict[str, Any]

# The code of every diagnostic that was saved as a plain sentence.
LEGACY_DIAGNOSTIC_CODE = "legacy_message"

# In versions 1 and 2, convergence was assessed on the traces whose names have these prefixes.
CONVERGENCE_TRACE_PREFIXES = ("log likelihood", "prediction")

# Versions 1 and 2 saved no missing-value codes. A variable's training range is taken as its mean ± this many sds.
TRAINING_RANGE_SDS = 5

# The keys of version 2 that version 3 renames, for each kind of object.
MODEL_KEYS = {
    "signature": "linear_predictor",
    "record": "fit_record",
    "sampling": "traces",
    "buffet": "ibp",
    "population": "training_statistics",
    "view_shares": "view_fractions",
}
VIEW_KEYS = {
    "level": "typical_level",
    "log": "log_transform",
    "kept": "selected_indices",
    "ranks": "rank_transform",
}
LOG_TRANSFORM_KEYS = {
    "size_genes": "reference_indices",
    "size_weights": "reference_weights",
    "size_typical": "reference_means",
}
CONVERSION_KEYS = {"whole": "total"}
RANK_TRANSFORM_KEYS = {"shares": "cdf"}
SIGNATURE_KEYS = {"networks": "factor_weights", "direct": "feature_weights", "shares": "variance_fractions"}
SAMPLING_KEYS = {"traces": "values", "trace_names": "names", "agreement": "chain_agreement"}
TASK_DRAWS_KEYS = {"genes": "feature_indices", "dense": "dense_weights", "deviates": "normal_deviates"}
POPULATION_KEYS = {
    "mean": "target_mean",
    "covariance": "target_covariance",
    "effects": "target_effects",
    "samples_per_person": "samples_per_subject",
    "levels": "level_range",
}
ALIGNMENT_KEYS = {"assumed": "assumption", "recovered": "recovered_fraction", "variance": "added_variance"}
CLINICAL_KEYS = {
    "shares": "variance_fractions",
    "alone": "baseline_coefficients",
    "alone_outcomes": "baseline_outcomes",
}
KERNEL_KEYS = {
    "networks": "factor_indices",
    "centres": "centers",
    "length": "length_scale",
    "root": "covariance_root",
    "share": "variance_fraction",
}
OUTCOME_KEYS = {
    "classes": {"aim": "threshold_criterion"},
    "ordered": {"overall": "marginal_cutpoints", "cuts": "cutpoints", "origin": "offset", "unit": "scale"},
    "survival": {
        "event": "event_name",
        "times": "event_times",
        "overall": "marginal_hazard",
        "baseline": "baseline_hazard",
        "centre": "center",
        "origin": "offset",
        "unit": "scale",
    },
}


def migrate_model(model: Header, arrays: dict[str, Any], version: int) -> Header:
    """Convert the header of a model from format `version` to the current version."""
    if version <= 1:
        model = _migrate_version_1_to_2(model, arrays)
    if version <= 2:
        model = _migrate_version_2_to_3(model, arrays)
        model["fit_record"]["settings"]["atlas"] = None
    return model


def _migrate_version_1_to_2(model: Header, arrays: dict[str, Any]) -> Header:
    """Version 1 had one view and uncorrelated factors, and marked a continuous outcome by an empty list of classes."""
    model = dict(model)
    settings = model["record"]["settings"]
    inputs = {"name": "expression", "input_genes": model.pop("input_genes"), "n_inputs": model.pop("n_inputs")}
    model["views"] = [model.pop("preprocessing") | inputs]

    outcomes = []
    for outcome in model["outcomes"]:
        if outcome["classes"]:
            parameters = {"kind": "classes", "classes": outcome["classes"], "head": settings["head"]}
        else:
            parameters = {"kind": "measurement", "mean": outcome["mean"], "sd": outcome["sd"]}
        outcomes.append({"name": outcome["name"]} | parameters)
    model["outcomes"] = outcomes

    n_factors = len(arrays[model["factors"]["loadings"]])
    arrays["correlation"] = np.eye(n_factors)
    arrays["replicability"] = np.full(n_factors, np.nan)
    model["factors"] = model["factors"] | {"correlation": "correlation", "replicability": "replicability"}
    if model["sampling"]:
        arrays["agreement"] = np.full(n_factors, np.nan)
        model["sampling"] = model["sampling"] | {"agreement": "agreement", "n_draws": settings["n_draws"]}
    return model


def _migrate_version_2_to_3(model: Header, arrays: dict[str, Any]) -> Header:
    """Version 3 names each key after its field, and has diagnostics with codes in place of lists of sentences."""
    model = _rename_keys(model, MODEL_KEYS)
    model["views"] = [_migrate_view(view) for view in model["views"]]
    model["outcomes"] = [_migrate_outcome(outcome) for outcome in model["outcomes"]]
    model["linear_predictor"] = _rename_keys(model["linear_predictor"], SIGNATURE_KEYS) | {"is_residual_form": True}

    model["covariates"] = [_migrate_encoder(encoder, arrays) for encoder in model["covariates"]]

    record = model["fit_record"]
    notices = _encode_legacy_diagnostics(record.pop("notices"), "info")
    record["diagnostics"] = notices + _encode_legacy_diagnostics(record.pop("cautions"), "warning")

    if model.get("traces"):
        traces = _rename_keys(model["traces"], SAMPLING_KEYS)
        arrays["must_converge"] = np.array([name.startswith(CONVERGENCE_TRACE_PREFIXES) for name in traces["names"]])
        model["traces"] = traces | {"must_converge": "must_converge"}
    if model.get("uncertainty"):
        uncertainty = model["uncertainty"]
        uncertainty["task_draws"] = [_rename_keys(draws, TASK_DRAWS_KEYS) for draws in uncertainty.pop("tasks")]
    if model.get("training_statistics"):
        model["training_statistics"] = _rename_keys(model["training_statistics"], POPULATION_KEYS)
    if model.get("alignment"):
        alignment = _rename_keys(model["alignment"], ALIGNMENT_KEYS)
        alignment["diagnostics"] = _encode_legacy_diagnostics(alignment.pop("notices"), "info")
        model["alignment"] = alignment
    for cohort in model.get("cohorts", []):
        cohort["views"] = [_migrate_view(view) for view in cohort["views"]]
    if model.get("clinical"):
        clinical = _rename_keys(model["clinical"], CLINICAL_KEYS)
        clinical["baseline_outcomes"] = [_migrate_outcome(outcome) for outcome in clinical["baseline_outcomes"]]
        clinical["variables"] = [_migrate_encoder(encoder, arrays) for encoder in clinical["variables"]]
        model["clinical"] = clinical
    if model.get("kernels"):
        model["kernels"] = [_rename_keys(kernel, KERNEL_KEYS) for kernel in model["kernels"]]
    return model


def _migrate_view(view: Header) -> Header:
    view = _rename_keys(view, VIEW_KEYS)
    del view["appearance"]
    view["log_transform"] = _rename_keys(view["log_transform"], LOG_TRANSFORM_KEYS)
    if view.get("conversion"):
        view["conversion"] = _rename_keys(view["conversion"], CONVERSION_KEYS)
    if view.get("rank_transform"):
        view["rank_transform"] = _rename_keys(view["rank_transform"], RANK_TRANSFORM_KEYS)
    return view


def _migrate_outcome(outcome: Header) -> Header:
    outcome = _rename_keys(outcome, OUTCOME_KEYS.get(outcome["kind"], {}))
    if outcome["kind"] == "measurement":
        outcome["number_format"] = _make_number_format(outcome["mean"], outcome["sd"])
    elif outcome["kind"] == "survival":
        outcome["time_format"] = {"missing_codes": select_codes_outside(0, outcome["last_time"])}
    return outcome


def _migrate_encoder(encoder: Header, arrays: dict[str, Any]) -> Header:
    if encoder["levels"]:
        return encoder
    number_format = _make_number_format(arrays[encoder["mean"]].item(), arrays[encoder["sd"]].item())
    return encoder | {"number_format": number_format}


def _make_number_format(mean: float, sd: float) -> Header:
    margin = TRAINING_RANGE_SDS * sd
    return {"missing_codes": select_codes_outside(mean - margin, mean + margin)}


def _rename_keys(header: Header, new_names: Mapping[str, str]) -> Header:
    """Return a copy of `header` in which each key that `new_names` lists is renamed."""
    return {new_names.get(key, key): value for key, value in header.items()}


def _encode_legacy_diagnostics(messages: list[str], severity: str) -> list[Header]:
    """Encode as diagnostics the sentences that were saved without a code."""
    return [
        {"code": LEGACY_DIAGNOSTIC_CODE, "severity": severity, "message": message, "values": {}} for message in messages
    ]
