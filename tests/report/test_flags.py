"""Flags on networks that may be artifacts, and the treatment of networks that do not replicate."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hostfactor import FactorClassifier, FactorModel
from hostfactor._simulation import make_factor_data
from hostfactor.report import make_report


def get_flag_causes(report):
    return {flag.cause for flag in report.data.flags}


def test_confounders_are_flagged_but_not_a_copy_of_the_outcome():
    X, scores, _ = make_factor_data(150, 500, 4, density=0.15)
    y = scores[:, 0] > 0
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta((300 * scores[:, 2]).round(), "D")
    metadata = {
        "site": np.where(scores[:, 1] > 0, "north", "south"),
        "run on": dates.astype(str),
        "diagnosis": np.where(y, "yes", "no"),
        "age": np.random.default_rng(0).uniform(20, 70, 150),
        "tube": [f"T{row}" for row in range(150)],
    }
    report = make_report(FactorClassifier().fit(X, y), X, y, sheet=metadata)
    assert get_flag_causes(report) == {"site", "run on"}
    assert report.data.build_network_table()["follows"].str.startswith("site (R² = 0.").sum() == 1


def test_column_that_identifies_replicates_flags_nothing():
    signal = make_factor_data(60, 500, 4, density=0.15, noise=0).X
    X = np.repeat(signal, 2, axis=0) + np.random.default_rng(1).normal(size=(120, 500))
    metadata = {"condition": [f"c{row // 2}" for row in range(120)]}
    assert not get_flag_causes(make_report(FactorModel().fit(X), X, sheet=metadata))


def test_array_background_is_flagged():
    X = make_factor_data(100, 1000, 2, density=0.1).X
    rng = np.random.default_rng(0)
    gene_means = rng.uniform(4, 12, 1000)
    X += gene_means + np.outer(rng.normal(size=100), (8 - gene_means) / 4)
    flags = make_report(FactorModel(scale="log").fit(X), X).data.flags
    assert [(flag.factor, flag.cause) for flag in flags] == [(0, "the genes' mean level")]


def test_outlier_flag_names_the_samples():
    X = make_factor_data(150, 1000, 2, density=0.1).X
    X[:3, :30] += 6
    (flag,) = make_report(FactorModel().fit(X), X).data.flags
    assert flag.cause == "a few outlying samples"
    assert set(flag.evidence.split(", ")) <= {"'0'", "'1'", "'2'"}


@pytest.mark.parametrize("has_labels", [True, False])
def test_unreplicated_network_is_marked_but_not_hidden(cohort, classifier, has_labels, tmp_path):
    y = cohort.y if has_labels else None
    unreplicated = make_report(classifier, cohort.X, y).data.leading_factors[0]
    factors = replace(classifier.model_.factors, replicability=np.where(np.arange(4) == unreplicated, 0.3, 0.9))
    report = make_report(replace(classifier.model_, factors=factors), cohort.X, y)
    data = report.data
    assert unreplicated in data.leading_factors
    assert unreplicated not in data.largest_factors
    if has_labels:
        assert data.leading_factors[0] != unreplicated
    has_marker = [label.startswith(f"{factor + 1}†") for factor, label in enumerate(data.network_labels)]
    assert has_marker == [factor == unreplicated for factor in range(4)]
    page = report.html()
    assert "3 of the 4 networks replicated" in page
    assert "did not replicate: 0.30" in page

    data.networks.write_gmt(tmp_path / "networks.gmt")
    lines = (tmp_path / "networks.gmt").read_text().splitlines()
    marked_sets = {line.split("\t")[0] for line in lines if "not replicate" in line}
    assert marked_sets == {f"factor_{unreplicated + 1}_up", f"factor_{unreplicated + 1}_down"}


def test_technical_network_never_leads_but_is_listed_if_it_carries_the_prediction(report):
    data = report.data
    technical = data.leading_factors[0]
    summary = data.networks.summary.assign(kind=np.where(np.arange(4) == technical, "technical", None))
    data = replace(data, networks=replace(data.networks, summary=summary))
    assert data.prediction_fractions["status"][technical] > 0.3
    assert technical not in data.select_associated_factors("status") + data.largest_factors
    assert data.leading_factors[-1] == technical
