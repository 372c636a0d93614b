"""Detection of the measurement scale."""

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorModel, InputError
from hostfactor._data.view import View
from hostfactor._preprocessing.quality_control import DataSubsample
from hostfactor._preprocessing.scale import decide_scale, detect_scale
from hostfactor._settings import Settings
from hostfactor._simulation import compute_recovery
from hostfactor.bundled import influenza

RNG = np.random.default_rng(0)
LOGS = RNG.normal(7, 2.5, 2000) + RNG.normal(0, 0.5, (12, 2000))
DEPTHS = RNG.uniform(0.4, 2.5, (12, 1))
COUNTS = RNG.poisson(2 ** (LOGS - 3) * DEPTHS).astype(float)
PROPORTIONS = COUNTS / COUNTS.sum(axis=1, keepdims=True)
EQUAL_DEPTH_COUNTS = RNG.poisson(2 ** (LOGS - 3))
SCALE_CASES = {
    "logs": (LOGS, "log"),
    "rounded logs": (LOGS.clip(0).round(), "log"),
    "log ratios": (LOGS - LOGS.mean(axis=0), "log"),
    "large and symmetric": (1000 * (LOGS - 7), "log"),
    "intensities": (2**LOGS, "linear"),
    "background-subtracted intensities": ((2**LOGS - RNG.normal(60, 30, LOGS.shape)).round(), "linear"),
    "TPM": (1e6 * COUNTS / COUNTS.sum(axis=1, keepdims=True), "linear"),
    "counts per 10,000": (1e4 * PROPORTIONS, "linear"),
    "counts per 10,000 of a gene subset": (1e4 * PROPORTIONS[:, :1500], "linear"),
    "logs of counts per 10,000": (np.log1p(1e4 * PROPORTIONS), "log"),
    "proportions": (PROPORTIONS, "linear"),
    "proportions of one sample": (PROPORTIONS[:1], "linear"),
    "2^−ΔΔCt": (2 ** (LOGS - LOGS[:6].mean(axis=0))[:, :40], "linear"),
    "Ct up to 45": (np.where(LOGS < 4, 45, 36 - LOGS), "log"),
    "integer intensities or zero": (np.where(LOGS < 4, 0, 1e4 * 2**LOGS).round(), "linear"),
    "estimated counts of equal depth": (
        np.where(LOGS[0] < 7, EQUAL_DEPTH_COUNTS, EQUAL_DEPTH_COUNTS * RNG.uniform(0.5, 1, LOGS.shape)),
        "counts",
    ),
    "counts": (COUNTS, "counts"),
    "estimated counts": (COUNTS * RNG.uniform(0.9, 1.1, COUNTS.shape), "counts"),
    "single cells": (RNG.poisson(2 ** (LOGS.clip(max=12) - 9)).astype(float), "counts"),
}


def make_abundances(logs):
    return 2 ** (logs - 8 + np.linspace(-3, 3, 400))


def make_methylation(logs):
    return 1 / (1 + make_abundances(logs) ** 2)


def make_composition(logs, detection_limit):
    abundances = make_abundances(logs)
    detected = abundances.where(abundances > detection_limit, 0)
    return detected.div(detected.sum(axis=1), axis=0)


def make_protein_intensities(logs):
    intensities = 1e6 * make_abundances(logs) * 2 ** np.linspace(-4, 4, 400)
    return intensities.where(intensities > 5e3, 0)


ASSAY_CASES = {
    "copy numbers": (lambda logs: np.digitize(logs, [6, 7, 9, 10]) - 2, "ranks"),
    "genotypes": (lambda logs: np.digitize(logs, [8.5, 10]), "ranks"),
    "low-depth counts": (lambda logs: np.random.default_rng(0).poisson(make_abundances(logs).clip(0, 2) / 3), "counts"),
    "methylation": (make_methylation, "fractions"),
    "methylation in percent": (lambda logs: 100 * make_methylation(logs), "fractions"),
    "microbiome": (lambda logs: make_composition(logs, detection_limit=0.2), "shares"),
    "microbiome in percent": (lambda logs: 100 * make_composition(logs, detection_limit=0), "shares"),
    "proteins": (make_protein_intensities, "linear"),
}


@pytest.mark.parametrize("case", SCALE_CASES)
def test_detect_scale(case):
    values, expected_scale = SCALE_CASES[case]
    assert detect_scale(DataSubsample.from_view(View(values))) == expected_scale


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_scale"),
    [("tb_gse94438", "log"), ("tb_hiv", "counts"), ("leukemia_golub", "linear"), ("breast_nki", "log")],
)
def test_scale_of_real_cohorts_is_detected(shared_data, name, expected_scale):
    path = shared_data / "sets" / name / "expression.tsv.gz"
    X = pd.read_csv(path, sep="\t", index_col=0, usecols=range(21)).T
    model = FactorModel().fit(X)
    assert model.scale_ == expected_scale
    assert np.isfinite(model.transform(X)).all()


@pytest.mark.parametrize("assay", ASSAY_CASES)
def test_scale_of_each_assay_is_detected(cohort, assay):
    make_values, expected_scale = ASSAY_CASES[assay]
    assert decide(np.asarray(make_values(cohort.X))).scale == expected_scale


@pytest.mark.parametrize("assay", ["methylation", "microbiome", "proteins"])
def test_factors_are_recovered_from_each_assay(cohort, assay):
    make_values, expected_scale = ASSAY_CASES[assay]
    model = FactorModel().fit(make_values(cohort.X))
    assert model.scale_ == expected_scale
    assert compute_recovery(cohort.loadings, model.components_, model.support_).correlation > 0.92


def test_compositions_are_invariant_to_their_unit(cohort):
    composition = make_composition(cohort.X, detection_limit=0.2)
    model = FactorModel().fit(composition)
    np.testing.assert_allclose(model.transform(100 * composition), model.transform(composition), atol=1e-4)


def test_imputed_shares_leave_a_part_for_the_features_that_are_not_modeled(cohort):
    composition = make_composition(cohort.X, detection_limit=0.2)
    model = FactorModel(max_genes=100).fit(composition)
    is_hidden = np.eye(120, 400, dtype=bool)
    values = model.impute(composition.mask(is_hidden)).values
    is_hidden = pd.DataFrame(is_hidden, columns=composition.columns)[values.columns].to_numpy()
    ratios = values.to_numpy()[is_hidden] / composition[values.columns].to_numpy()[is_hidden].clip(1e-9)
    assert np.median(ratios) == pytest.approx(1, abs=0.3)


def test_fractions_are_validated_and_imputed_within_their_range(cohort):
    fractions = make_methylation(cohort.X)
    model = FactorModel().fit(fractions)
    with pytest.raises(InputError, match="from 0 to 1, but one is"):
        model.transform(100 * fractions)
    values, lower, upper = model.impute(fractions.mask(np.eye(120, 400, dtype=bool)))
    assert np.all((lower >= 0) & (lower <= values) & (values <= upper) & (upper <= 1))
    assert np.mean(np.diag((lower <= fractions) & (fractions <= upper))) > 0.8


@pytest.mark.filterwarnings("ignore:.*converted")
def test_observed_and_imputed_values_have_one_unit_after_a_conversion(cohort, classifier):
    hidden_mask = np.eye(*cohort.new_X.shape, dtype=bool)
    values = classifier.impute((np.exp2(cohort.new_X) - 1).mask(hidden_mask)).values.to_numpy()
    np.testing.assert_allclose(values[~hidden_mask], cohort.new_X.to_numpy()[~hidden_mask], atol=0.2)
    assert values[hidden_mask].mean() == pytest.approx(8, abs=0.3)


def test_negative_counts_are_rejected(cohort):
    with pytest.raises(InputError, match="cannot be counts: one is -"):
        FactorModel(scale="counts").fit(cohort.X - 8)


def test_one_logged_sample_among_intensities_is_named_in_the_error():
    rng = np.random.default_rng(0)
    logs = rng.normal(9, 1.5, 200) + rng.normal(0, 0.3, (40, 200))
    X = pd.DataFrame(2**logs, index=[f"s{index}" for index in range(40)])
    X.iloc[1] = logs[1]
    with pytest.raises(InputError, match="not on one scale: 's1' stay below"):
        FactorModel().fit(X)


def make_cts(n_genes):
    """Generate Ct values of 22 to 32, in which the first three genes come up three cycles earlier in the odd rows."""
    rng = np.random.default_rng(0)
    cts = rng.uniform(24, 31, n_genes) + rng.normal(0, 0.4, (40, n_genes))
    cts[1::2, :3] -= 3
    return cts


def decide(values, format_scale=None, reference_logs=None):
    return decide_scale(DataSubsample.from_view(View(values)), format_scale, Settings(), reference_logs)


@pytest.mark.parametrize("n_genes", [4, 768])
def test_values_that_may_be_cts_or_log_intensities_need_a_declared_scale(n_genes):
    is_case = np.arange(40) % 2
    with pytest.raises(InputError, match="--scale ct or --scale log"):
        FactorClassifier().fit(make_cts(n_genes), is_case)
    model = FactorClassifier(scale="ct").fit(make_cts(n_genes), is_case)
    assert (model.signature()["weight"].nlargest(3).index.get_level_values(-1).sort_values() == ["0", "1", "2"]).all()


def test_evidence_decides_between_cts_and_log_intensities():
    cts = make_cts(96)
    is_undetected = np.eye(40, 96, dtype=bool)
    assert decide(cts, "ct")[:2] == ("ct", "format")
    assert decide(cts, "log")[:2] == ("log", "format")
    assert decide(np.where(is_undetected, 40, cts))[:2] == ("ct", "values")
    assert decide(make_cts(3000)).scale == "log"
    assert decide(cts, reference_logs=35 - cts[0]).scale == "ct"
    assert decide(cts - 25, reference_logs=35 - cts[0]).scale == "ct"
    assert decide(cts, reference_logs=cts[0] - 20).scale == "log"


def test_zeros_of_a_large_panel_prove_logs_unless_they_are_at_the_high_end():
    values = make_cts(384)
    means = values.mean(axis=0)
    is_odd_row = np.arange(40)[:, None] % 2 == 1
    assert decide(np.where(values < 25, 0, values)).scale == "log"
    assert decide(np.where(is_odd_row & (means == np.sort(means)[192]), 0, values)).scale == "log"
    is_scattered = np.random.default_rng(0).random((40, 96)) < 0.1
    for ambiguous_values in (
        np.where(values > 30, 0, values),
        np.where(is_odd_row & (means == means.max()), 0, values),
        np.where(is_scattered, 0, make_cts(96)),
    ):
        with pytest.raises(InputError, match="--scale ct or --scale log"):
            decide(ambiguous_values)
    assert 0 in decide(np.where(values > 30, 0, values), "ct").nondetect_codes


@pytest.mark.parametrize(
    ("name_format", "expected_scale"),
    [("dCt_G{}x", "ct"), ("G{} (ΔΔCq)", "ct"), ("G{}_neg_dCt", "log"), ("CT{}", "log")],
)
def test_gene_names_declare_delta_cts(name_format, expected_scale):
    X = pd.DataFrame(make_cts(16) - 25).rename(columns=name_format.format)
    signature = FactorClassifier().fit(X, np.arange(40) % 2).signature()["weight"]
    assert np.sign(signature.loc[signature.abs().idxmax()]) == (1 if expected_scale == "ct" else -1)


def test_low_values_of_abundant_genes_need_a_declared_scale():
    targets = pd.DataFrame(make_cts(16) - 20).add_prefix("G")
    noise = np.random.default_rng(1).normal(0, 0.1, 40)
    for X in (targets.assign(Actb=1 + noise, Gapdh=2 - noise), targets.assign(GAPDH=0.0)):
        with pytest.raises(InputError, match=r"low in the genes that are usually abundant.*--scale ct or --scale log"):
            FactorModel().fit(X)
        assert FactorModel().fit(12 - X).scale_ == "log"
    varying = targets.assign(Actb=1 + noise, Gapdh=2 - noise)
    assert FactorModel().fit(varying - varying.mean()).scale_ == "log"


@pytest.mark.parametrize(("n_genes", "format_name"), [(24, str.upper), (96, str.capitalize)])
def test_typical_abundances_give_the_direction_of_a_panel_without_housekeeping_genes(n_genes, format_name):
    logs = influenza()[0].iloc[:40].drop(columns=["ACTB", "GAPDH", "B2M"], errors="ignore")
    logs = logs.sample(n_genes, axis=1, random_state=0).rename(columns=format_name)

    def decide_named(table):
        return decide_scale(DataSubsample.from_view(View(table.to_numpy(), list(table))), None, Settings()).scale

    for cts in (14 - logs, 36 - logs):
        with pytest.raises(InputError, match=r"usually abundant.*--scale ct or --scale log"):
            decide_named(cts)
    assert [decide_named(table) for table in (logs, logs - 14, logs + 16)] == ["log"] * 3


@pytest.mark.parametrize("view", ["proteins", "metabolites"])
def test_real_log_intensities_in_the_ct_range_are_logs(shared_data, view):
    table = pd.read_csv(shared_data / "sets" / "covid_gse157103" / f"{view}.tsv.gz", sep="\t", index_col=0)
    for fold in range(5):
        assert decide(table.to_numpy().T[np.arange(table.shape[1]) % 5 != fold]).scale == "log"
