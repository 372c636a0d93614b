import io
import json
import time
import tracemalloc
import typing
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorModel, FactorRegressor, InputError, load
from hostfactor._model.fitted_model import FittedModel
from hostfactor._model.serialization import FORMAT_VERSION, get_field_types, is_record_type, load_parts, save_parts
from hostfactor._outcomes import OUTCOME_TYPES, Outcome

# The keys of format version 3, by the path of each object in the header. A class that occurs at several paths is
# listed at the first. Changing a key requires a new FORMAT_VERSION and a migration.
SCHEMA = {
    "model": (
        "views factors covariates outcomes linear_predictor fit_record traces uncertainty ibp training_statistics "
        "panel_factors alignment cohorts clinical kernels view_fractions"
    ),
    "model.views": (
        "name input_genes n_inputs typical_level log_transform selected_indices mean sd missing_codes "
        "conversion rank_transform detection_limits"
    ),
    "model.views.log_transform": "scale offset reference_indices reference_weights reference_means",
    "model.views.conversion": "kind total margin selected_share",
    "model.views.detection_limits": "codes values",
    "model.views.rank_transform": "knots cdf",
    "model.factors": (
        "loadings variance support precision covariate_effects evidence correlation replicability explained labels"
    ),
    "model.factors.labels": "id name kind",
    "model.covariates": "name levels mean sd number_format",
    "model.covariates.number_format": "unit decimal_mark missing_codes",
    "model.outcomes[classes]": "name classes head first_is_positive threshold threshold_criterion",
    "model.outcomes[measurement]": "name mean sd number_format",
    "model.outcomes[ordered]": "name classes marginal_cutpoints cutpoints offset scale",
    "model.outcomes[survival]": (
        "name event_name event_value horizons event_times marginal_hazard baseline_hazard last_time center offset "
        "scale time_format is_event_by_level"
    ),
    "model.linear_predictor": (
        "intercept factor_weights feature_weights out_of_fold variance_fractions is_residual_form"
    ),
    "model.fit_record": "n_samples settings objective converged diagnostics sample_structure",
    "model.fit_record.sample_structure": "id_checksum groups cohorts",
    "model.fit_record.diagnostics": "code severity message values",
    "model.traces": "values names must_converge r_hat ess chain_agreement n_draws",
    "model.uncertainty": "membership score_variance task_draws",
    "model.uncertainty.task_draws": "coefficients feature_indices dense_weights variance normal_deviates",
    "model.ibp": "gene_selection factor_counts tree likelihood_power",
    "model.ibp.tree": "linkage support",
    "model.training_statistics": (
        "target_mean target_covariance target_effects samples_per_subject level_range class_variances"
    ),
    "model.alignment": "n_samples assumption recovered_fraction added_variance diagnostics",
    "model.cohorts": "name n_samples views",
    "model.clinical": "variables weights covariance variance_fractions baseline_coefficients baseline_outcomes",
    "model.kernels": "task factor_indices centers length_scale weights covariance_root variance_fraction",
}


def collect_schema(annotation, path, schema, visited):
    """Add to `schema` the keys of every dataclass and named tuple that `annotation` can reach."""
    if annotation is Outcome:
        for kind in ("classes", "measurement", "ordered", "survival"):
            collect_schema(OUTCOME_TYPES[kind], f"{path}[{kind}]", schema, visited)
    elif not is_record_type(annotation):
        for argument in typing.get_args(annotation):
            collect_schema(argument, path, schema, visited)
    elif annotation not in visited:
        visited.add(annotation)
        schema[path] = set(get_field_types(annotation))
        for name, field_type in get_field_types(annotation).items():
            collect_schema(field_type, f"{path}.{name}", schema, visited)


def test_schema_of_the_current_format_is_pinned():
    schema = {}
    collect_schema(FittedModel, "model", schema, set())
    assert FORMAT_VERSION == 3
    assert schema == {path: set(keys.split()) for path, keys in SCHEMA.items()}


class Point(NamedTuple):
    x: np.ndarray
    y: np.ndarray


@dataclass
class ReorderedPoint:
    y: np.ndarray
    x: np.ndarray
    label: str = "default"


@dataclass
class RenamedPoint:
    x: np.ndarray
    z: np.ndarray | None = None


def test_keys_are_matched_to_fields_by_name(tmp_path):
    path = tmp_path / "point.npz"
    save_parts(path, point=Point(x=np.zeros(1), y=np.ones(1)))
    (point,) = load_parts(path, "point", point=ReorderedPoint)
    assert (point.x, point.y, point.label) == (0, 1, "default")
    with pytest.raises(InputError, match="is not a hostfactor point"):
        load_parts(path, "point", point=RenamedPoint)


@pytest.mark.parametrize(
    "model", [FactorModel(max_genes=300), FactorClassifier(head="probit"), FactorRegressor(panel_size=10)], ids=repr
)
def test_saved_model_round_trips(cohort, model, tmp_path):
    y = cohort.level if isinstance(model, FactorRegressor) else (cohort.y == "sick").astype(int)
    covariates = {"batch": ["a", "b"] * 60, "age": np.arange(120.0)}
    model.fit(cohort.X, y, covariates=covariates).save(tmp_path / "model.npz")
    loaded = load(tmp_path)
    assert type(loaded) is type(model)
    assert loaded.get_params() == model.get_params()
    assert loaded.notices_ == model.notices_
    np.testing.assert_array_equal(loaded.components_, model.components_)
    pd.testing.assert_frame_equal(loaded.predict_table(cohort.X, covariates), model.predict_table(cohort.X, covariates))


def test_newer_format_version_asks_for_an_upgrade(tmp_path):
    np.savez(tmp_path / "model.npz", header=json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        load(tmp_path)


@pytest.mark.parametrize("content", ["text", "truncated", "other arrays", "pickle", "absent"])
def test_file_that_is_not_a_model_is_rejected(classifier, tmp_path, content):
    path = tmp_path / "model.npz"
    if content == "text":
        path.write_text("gene\ts1\n")
    elif content == "truncated":
        classifier.save(path)
        path.write_bytes(path.read_bytes()[:5000])
    elif content == "other arrays":
        np.savez(path, x=np.ones(3))
    elif content == "pickle":
        np.savez(path, header=np.array({}, dtype=object))
    with pytest.raises(InputError, match=r"model\.npz"):
        load(path)


def test_corrupt_model_is_rejected_or_unaffected(classifier, cohort, tmp_path):
    path = tmp_path / "model.npz"
    classifier.save(path)
    original = path.read_bytes()
    expected = classifier.predict_proba(cohort.X[:2])
    # The archive's directory and the arrays' headers are where libraries raise exceptions of unusual types.
    array_start = original.rindex(b"NUMPY")
    for offset in [*range(len(original) - 150, len(original)), *range(array_start, array_start + 70)]:
        corrupt = bytearray(original)
        corrupt[offset] ^= 0x21
        path.write_bytes(corrupt)
        with suppress(InputError):
            np.testing.assert_array_equal(load(path).predict_proba(cohort.X[:2]), expected)


def rewrite_archive(path, replacements, compression=zipfile.ZIP_STORED):
    """Rewrite the archive at `path` with valid checksums, and with the members in `replacements`."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in (members | replacements).items():
            archive.writestr(name, content)


def encode_array_header(dtype, shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": dtype, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def assert_quickly_rejected(path, message):
    tracemalloc.start()
    start_time = time.process_time()
    with pytest.raises(InputError, match=f"is damaged.*{message}"):
        load(path)
    elapsed_seconds = time.process_time() - start_time
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert elapsed_seconds < 1
    assert peak_bytes < 20e6


@pytest.mark.parametrize("member", ["model.factors.loadings.npy", "header.npy", "unused.npy"])
@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        ("<f8", (10**11,), "declares 800,000,000,000 bytes, but holds 0"),
        ("<f4", (20_000, 20_000), "declares 1,600,000,000 bytes"),
        ("<U500000000", (), "declares 2,000,000,000 bytes"),
        ("<f8", (2**32, 2**32), "declares 147,"),
        ("<f8", (0, 10**11), "holds no values"),
        ("|V0", (10**11,), "holds no values"),
    ],
)
def test_model_that_declares_a_huge_array_is_damaged(classifier, tmp_path, member, dtype, shape, message):
    path = tmp_path / "model.npz"
    classifier.save(path)
    rewrite_archive(path, {member: encode_array_header(dtype, shape)})
    assert_quickly_rejected(path, message)


def test_model_that_expands_beyond_the_limit_is_damaged(classifier, tmp_path):
    path = tmp_path / "model.npz"
    classifier.save(path)
    zeros = encode_array_header("|u1", (80 * 2**20,)) + bytes(80 * 2**20)
    rewrite_archive(path, {"unused.npy": zeros}, zipfile.ZIP_DEFLATED)
    assert_quickly_rejected(path, "it expands to 8")


@pytest.mark.parametrize("has_gene_names", [False, True])
def test_model_that_declares_too_many_genes_is_damaged(classifier, tmp_path, has_gene_names):
    view = replace(classifier.model_.views[0], n_inputs=10**11)
    if not has_gene_names:
        view = replace(view, input_genes=None)
    save_parts(tmp_path / "model.npz", model=replace(classifier.model_, views=[view]))
    assert_quickly_rejected(tmp_path, "declares 100,000,000,000 genes")


def test_recompressed_model_is_read(classifier, cohort, tmp_path):
    path = tmp_path / "model.npz"
    classifier.save(path)
    rewrite_archive(path, {}, zipfile.ZIP_DEFLATED)
    np.testing.assert_array_equal(load(path).predict_proba(cohort.X), classifier.predict_proba(cohort.X))
