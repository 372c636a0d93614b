"""The public plot functions, and their agreement with the report."""

import inspect
import io
import re
import struct
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import hostfactor
from hostfactor import (
    FactorClassifier,
    FactorModel,
    FactorRegressor,
    FactorSurvival,
    InputError,
    cross_validate,
    plotting,
)
from hostfactor.interpretation import find_networks
from hostfactor.report import comparison_report, make_report

pytest.importorskip("vl_convert")


def list_texts(figure):
    return list(ElementTree.fromstring(figure._repr_svg_()).itertext())


def get_point_field(figure, name):
    """Return one field of the points, in the order of the samples."""
    records = [record for layer in figure.spec["layer"] for record in layer["data"]["values"] if "sample" in record]
    return pd.concat([pd.Series(record[name], record["sample"]) for record in records]).sort_index().to_numpy()


def assert_report_has(report, *figures):
    specs = [report.figure(title).spec for title in report.charts]
    for figure in figures:
        assert figure.spec in specs, figure


@pytest.fixture(scope="module")
def validation(cohort):
    by = {"site": np.arange(120) % 2}
    return cross_validate(
        FactorClassifier(), cohort.X, cohort.y, n_folds=2, jobs=1, by=by, signatures={"S": ["G1", "G2"]}
    )


def test_functions_draw_the_charts_of_the_report(cohort, classifier, validation):
    X, y = cohort.X, cohort.y
    report = make_report(classifier, X, y, validation=validation)
    leading_factors = [factor + 1 for factor in report.data.leading_factors]
    assert_report_has(
        report,
        plotting.plot_roc(validation),
        plotting.plot_calibration(validation),
        plotting.plot_confusion(validation),
        plotting.plot_subgroups(validation),
        plotting.plot_signatures(validation),
        plotting.plot_variance(classifier, leading_factors),
        plotting.plot_loadings(classifier, factor=2, n_genes=8),
        plotting.plot_loading_matrix(classifier),
        plotting.plot_prediction_shares(classifier),
        plotting.plot_weights(classifier),
        plotting.plot_objective(classifier),
        plotting.plot_factor(classifier, X, y, factor="factor_3"),
        plotting.plot_associations(classifier, X, y),
    )
    assert list_texts(plotting.plot_heatmap(classifier, X, y, factors=leading_factors)) == list_texts(
        report.figure("The leading networks' genes in each sample")
    )


def test_survival_and_regression_plots(cohort):
    times = np.random.default_rng(0).exponential(np.exp(-cohort.level / 3))
    y = pd.DataFrame({"time": np.minimum(times, 2), "event": times < 2}, index=cohort.X.index)
    validation = cross_validate(FactorSurvival(), cohort.X, y, n_folds=2, jobs=1)
    model = FactorSurvival().fit(cohort.X, y)
    functions = [
        plotting.plot_risk_groups,
        plotting.plot_calibration,
        plotting.plot_auc_over_time,
        plotting.plot_brier_over_time,
    ]
    report = make_report(model, cohort.X, y, validation=validation)
    assert_report_has(report, plotting.plot_factor(model, cohort.X, y), *(plot(validation) for plot in functions))
    assert "later event" in list_texts(plotting.plot_heatmap(model, cohort.X, y))

    validation = cross_validate(FactorRegressor(), cohort.X, cohort.level, n_folds=2, jobs=1)
    np.testing.assert_allclose(get_point_field(plotting.plot_predictions(validation), "x"), cohort.level, atol=1e-3)


def test_plots_of_views_and_predictors(cohort):
    X = {"rna": cohort.X.iloc[:, :300], "protein": cohort.X.iloc[:80, 300:]}
    predictors = cohort.level.to_frame()
    model = FactorClassifier().fit(X, cohort.y, predictors=predictors)
    report = make_report(model, X, cohort.y, predictors=predictors)
    assert_report_has(
        report, plotting.plot_variance(model), plotting.plot_view_shares(model), plotting.plot_clinical_weights(model)
    )
    genes = plotting.plot_loadings(model, view="protein").spec["usermeta"]["y"]["categories"]
    assert {gene.partition(":")[0] for gene in genes} == {"protein"}
    np.testing.assert_allclose(
        get_point_field(plotting.plot_gene(model, X, "G310"), "y"), X["protein"]["G310"], atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_plots_of_the_buffet_and_of_a_comparison(cohort, classifier):
    model = FactorModel(prior="ibp", tree=True, n_burnin=30, n_draws=30, n_chains=2, n_jobs=1)
    model.fit(cohort.X)
    functions = [plotting.plot_trace, plotting.plot_factor_count, plotting.plot_gene_selection, plotting.plot_tree]
    assert_report_has(
        make_report(model, cohort.X),
        plotting.plot_factor_count(model, trace=True),
        *(plot(model) for plot in functions),
    )
    models = {"first": classifier, "second": model}
    assert_report_has(comparison_report(models), plotting.plot_shared_networks(models))


def test_nonlinear_term(cohort, classifier):
    scores = classifier.transform(cohort.new_X)
    y = scores[:, 0] * scores[:, 1]
    model = FactorRegressor(nonlinear=True).fit(cohort.new_X, y)
    assert_report_has(make_report(model, cohort.new_X, y), plotting.plot_nonlinear_term(model, cohort.new_X))


def test_scores_are_colored_by_a_column_that_is_joined_by_id(cohort, classifier):
    name = find_networks(classifier).summary["name"].iloc[3]
    figure = plotting.plot_scores(classifier, cohort.X, color=cohort.level[::-1], factors=(3, name))
    scores = classifier.transform(cohort.X)
    for field, expected in {"x": scores[:, 2], "y": scores[:, 3], "value": cohort.level}.items():
        np.testing.assert_allclose(get_point_field(figure, field), expected, atol=1e-3)
    assert "level" in list_texts(figure)
    assert {"sick", "well", "no status"} <= set(
        list_texts(plotting.plot_scores(classifier, cohort.X, cohort.y.where(np.arange(120) < 100)))
    )


def test_whole_numbers_are_ordered_by_value_or_shown_on_a_gradient(cohort, classifier):
    days = np.tile([2, 4, 8, 10, 20, 30, 100, 200], 15)
    categories = plotting.plot_factor(classifier, cohort.X, days).spec["usermeta"]["y"]["categories"]
    assert list(map(int, categories)) == days[:8].tolist()
    assert get_point_field(plotting.plot_scores(classifier, cohort.X, days), "value").tolist() == days.tolist()


def test_heat_map_keeps_every_tertile_of_a_narrow_range(cohort, classifier):
    figure = plotting.plot_heatmap(classifier, cohort.X, 7.4 + cohort.level / 10_000)
    assert sorted(figure.spec["usermeta"]["sampleIds"]) == sorted(cohort.X.index)


def test_time_course_orders_and_colors_classes_like_the_scores(cohort, classifier):
    days = np.arange(120) % 4
    stages = pd.Series(pd.Categorical.from_codes(np.arange(120) // 15, list("hgfedcba"), ordered=True), cohort.X.index)
    legends = [
        [(color, label) for color, label in zip(colors, figure.spec["params"][0]["value"], strict=True) if label]
        for figure in (
            plotting.plot_time_course(classifier, cohort.X, days, color=stages),
            plotting.plot_scores(classifier, cohort.X, stages),
        )
        for colors in [figure.spec["layer"][0]["encoding"]["color"]["scale"]["range"]]
    ]
    assert legends[0] == legends[1]


def test_columns_of_an_anndata_are_given_by_name(cohort, classifier):
    anndata = pytest.importorskip("anndata")
    grades = pd.qcut(cohort.level, 3, labels=["low", "mid", "high"])
    adata = anndata.AnnData(cohort.X, pd.DataFrame({"grade": grades, "day": np.arange(120) % 4, "status": cohort.y}))
    figure = plotting.plot_factor(classifier, adata, "grade", color="status")
    assert figure.spec["usermeta"]["y"]["categories"] == ["low", "mid", "high"]
    assert {"day", "sick", "well"} <= set(
        list_texts(plotting.plot_time_course(classifier, adata, "day", color="status"))
    )
    assert {"grade", "day", "status"} <= set(list_texts(plotting.plot_links(classifier, adata, adata.obs)))


def test_gene_is_plotted_against_its_network(cohort, classifier):
    gene = cohort.X.columns[classifier.components_[2].argmax()]
    correlation = np.corrcoef(cohort.X[gene], classifier.transform(cohort.X)[:, 2])[0, 1]
    figure = plotting.plot_gene(classifier, cohort.X, gene.lower(), factor=3)
    assert figure.spec["title"] == f"{gene} and network 3 (r = {correlation:.2f})"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, X: plotting.plot_loadings(model, 0), "from 1 to 4"),
        (lambda model, X: plotting.plot_variance(FactorClassifier()), "Call fit first"),
        (lambda model, X: plotting.plot_scores(model, X, color="sex"), "not a column of X.obs"),
        (lambda model, X: plotting.plot_scores(model, X, color=[1, 2]), "120"),
        (lambda model, X: plotting.plot_gene(model, X, "ABC"), "not in the training data"),
        (lambda model, X: plotting.plot_weights(model, "age"), "must be one of 'status:sick'"),
        (lambda model, X: plotting.plot_tree(model), "prior='ibp'"),
        (lambda model, X: plotting.plot_roc(model), "result of cross_validate"),
        (lambda model, X: plotting.plot_scores(model, X, factors=1.5), "from 1 to 4"),
        (lambda model, X: plotting.plot_associations(model, X, ["sick"] * len(X)), "does not vary"),
    ],
)
def test_invalid_arguments_are_explained(cohort, classifier, call, message):
    with pytest.raises(InputError, match=message):
        call(classifier, cohort.X)


def test_figure_is_saved_at_the_requested_size_with_whole_names(cohort, classifier):
    long_name = "a class with a name that is much too long for the axis of a chart"
    figure = plotting.plot_factor(classifier, cohort.X, cohort.y.replace("sick", long_name))
    streams = {name: io.BytesIO() for name in ("png", "pdf", "svg")}
    for name, stream in streams.items():
        figure.savefig(stream, format=name, width_mm=127, height_mm=50.8, dpi=300)
    assert struct.unpack(">II", streams["png"].getvalue()[16:24]) == pytest.approx((1500, 600), abs=6)
    media_box = re.search(rb"/MediaBox ?\[0 0 ([\d.]+) ([\d.]+)", streams["pdf"].getvalue())
    assert list(map(float, media_box.groups())) == pytest.approx([360, 144], abs=1.5)
    svg = ElementTree.fromstring(streams["svg"].getvalue())
    assert long_name in svg.itertext()
    points_per_pixel = 360 / float(svg.get("viewBox").split()[2])
    assert 12 * points_per_pixel == pytest.approx(7, abs=0.1)


@pytest.mark.parametrize("name", [name for name in plotting.__all__ if name != "Figure"])
def test_docstring_describes_every_parameter(name):
    function = getattr(plotting, name)
    assert re.findall(r"^(\w+) : .*\n    \w", function.__doc__, re.M) == list(inspect.signature(function).parameters)


def test_scores_of_several_cohorts_need_no_clinical_predictors(cohort):
    cohorts = np.repeat(["north", "south"], 60)
    predictors = cohort.level.to_frame()
    model = FactorClassifier().fit(cohort.X, cohort.y, predictors=predictors, cohorts=cohorts)
    scores = get_point_field(plotting.plot_scores(model, cohort.X, cohorts=cohorts), "x")
    assert abs(np.corrcoef(scores, cohort.X @ model.components_[0])[0, 1]) > 0.95


def test_results_have_short_reprs(cohort, classifier, validation):
    expected_words = [
        (find_networks(classifier), "4 networks"),
        (validation, f"auc {validation.metrics['status']['auc']:.3f}"),
        (classifier.model_, "n_factors=4"),
        (make_report(classifier, cohort.X, cohort.y), "charts"),
        (plotting.plot_variance(classifier), "Variance explained"),
    ]
    for result, words in expected_words:
        assert words in repr(result)
        assert len(repr(result)) < 500
    assert {"FactorClassifier", "FactorSurvival"} <= set(dir(hostfactor))
