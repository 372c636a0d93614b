"""Any two features work together, or are rejected before any computation, in Python and on the command line.

The data are generated so that a fit which ignored one of its inputs would predict wrongly.
"""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest

from hostfactor import InputError, compute_associations, load, pipeline, validate
from hostfactor._data import storage
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor.cli.app import start_local_cluster
from tests.support.combinations import (
    DIMENSIONS,
    GENES_PER_FACTOR,
    INVALID_PAIRS,
    PANEL_SIZE,
    PRIOR_SETS,
    build_fit_arguments,
    convert_to_python_input,
    fit_in_python,
    generate_cases,
    get_gene_ids,
    make_signatures,
    make_test_data,
    write_input_files,
)
from tests.support.command_line import read_tsv, run_command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The chains are too short to converge.

CASES = list(generate_cases())
# The command line has no sample weights.
COMMAND_LINE_CASES = [[choice for choice in case if choice != "weights"] for case in CASES]
QUICK_COMMAND_LINE_CASE = ["logistic", "vb", "dense", "views", "atlas", "prior_sets", "symbols", "signatures"]


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("distributed")
    with start_local_cluster(1, port=0) as cluster:
        yield cluster


@pytest.fixture
def scheduler(case, tmp_path, monkeypatch, request):
    """Set up the backend of `case` in a temporary working directory, and return the address of its cluster, if any."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(storage, "MAX_CHUNK_ROWS", 130)
    if "disk" in case:
        monkeypatch.setattr(storage, "MAX_LOADED_BYTES", 0)
    return request.getfixturevalue("cluster").scheduler_address if "cluster" in case else None


def assert_model_uses_every_input(case, model):
    outcome_type, method, *_ = case
    samples, y = make_test_data(case)
    X = convert_to_python_input(case, samples)
    eta = model.explain(X, **samples.variables).sum(axis=1).to_numpy()
    true_eta = samples.causes.sum(axis=1).to_numpy()

    # The true coefficient of each cause is 1, and that of the batch is 0.
    is_complete = ~samples.lacks_proteins
    design = samples.causes.assign(batch=samples.batch, constant=1)[is_complete]
    coefficients = pd.Series(np.linalg.lstsq(design, eta[is_complete])[0], design.columns)
    coefficients /= coefficients[samples.causes.columns].max()
    assert coefficients[samples.causes.columns].min() > 0.4, coefficients
    assert abs(coefficients["batch"]) < 0.2, coefficients
    assert np.corrcoef(eta[is_complete], true_eta[is_complete])[0, 1] > 0.85
    if "views" in case:
        eta_without_proteins = true_eta - samples.causes["views"]
        assert np.corrcoef(eta[~is_complete], eta_without_proteins[~is_complete])[0, 1] > 0.7
    min_score = {"continuous": 0.6, "ordinal": 0.4}.get(outcome_type, 0.72)
    assert model.score(X, y, **samples.variables) > min_score

    assert (model.model_.n_required_genes <= PANEL_SIZE) == ("panel" in case)
    assert (model.diagnostics_ is not None) == (method in ("gibbs", "ibp"))
    assert (model.gene_selection_ is not None) == (method == "ibp")
    if "panel" not in case:  # A panel has no factors.
        labels = [label for label in model.model_.factors.get_labels() if label is not None]
        assert sum(label.name in PRIOR_SETS for label in labels) == ("prior_sets" in case)
        assert sum(label.name not in PRIOR_SETS for label in labels) == (2 if "atlas" in case else 0)


def assert_relevant_genes_are_associated(case, gene_table):
    """Assert that the genes of factor 0 pass their test, and that few of factor 2 do."""
    q_values = gene_table.set_index(gene_table["gene"].str.removeprefix("expression:"))["q"]
    gene_ids = get_gene_ids(case)
    relevant_q_values = q_values.filter(gene_ids[:GENES_PER_FACTOR])
    assert len(relevant_q_values) > 0
    assert relevant_q_values.max() < 0.05
    assert not (q_values.filter(gene_ids[-GENES_PER_FACTOR:]) < 0.001).any()


def assert_relevant_signature_predicts(comparisons):
    overall = comparisons.drop_duplicates("signature").set_index("signature")
    concordance = overall["auc" if "auc" in overall else "c_index"]
    assert concordance["relevant"] > 0.57
    assert abs(concordance["irrelevant"] - 0.5) < 0.12


def test_cases_cover_every_valid_pair():
    covered_pairs = set()
    for case in CASES:
        choices = [next((choice for choice in dimension if choice in case), dimension[0]) for dimension in DIMENSIONS]
        covered_pairs.update(combinations(choices, 2))
    all_pairs = {pair for first, second in combinations(DIMENSIONS, 2) for pair in product(first, second)}
    assert covered_pairs == all_pairs - INVALID_PAIRS.keys()


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_features_work_together_in_python(case, scheduler, tmp_path):
    estimator = fit_in_python(case, tmp_path, scheduler)
    estimator.save("model.npz")
    assert_model_uses_every_input(case, load("model.npz"))

    samples, y = make_test_data(case)
    X = convert_to_python_input(case, samples)
    arguments = samples.variables | {"cohorts": samples.cohorts if "cohorts" in case else None}
    if "associations" in case:
        assert_relevant_genes_are_associated(case, compute_associations(estimator, X, y, features="genes", **arguments))
    if "signatures" in case:
        validation = validate(estimator, X, y, signatures=make_signatures(), **arguments)
        assert_relevant_signature_predicts(validation.comparisons)


@pytest.mark.parametrize(
    "case",
    [QUICK_COMMAND_LINE_CASE, *(pytest.param(case, marks=pytest.mark.slow) for case in COMMAND_LINE_CASES)],
    ids="-".join,
)
def test_features_work_together_on_the_command_line(case, scheduler):
    arguments = build_fit_arguments(case, scheduler)
    if "signatures" in case:
        options = [f"--signature {name}={','.join(genes)}" for name, genes in make_signatures().items()]
        run_command(f"cv {arguments} {' '.join(options)} --folds 2 --jobs 1 --out out")
        assert_relevant_signature_predicts(read_tsv("out/comparisons.tsv").reset_index())
    else:
        run_command(f"fit {arguments} --out out")
    model = load("out")
    assert_model_uses_every_input(case, model)
    assert_relevant_genes_are_associated(case, read_tsv("out/gene_associations.tsv").reset_index())

    samples, y = make_test_data(case)
    run_command(f"predict out {write_input_files(case, samples, y, 'new')} --out predictions.tsv")
    expected = model.predict_table(convert_to_python_input(case, samples), **samples.variables).select_dtypes(float)
    np.testing.assert_allclose(read_tsv("predictions.tsv")[expected.columns], expected, atol=1e-3)


@pytest.mark.parametrize(("method", "option"), INVALID_PAIRS)
def test_invalid_pair_is_rejected_before_preprocessing(method, option, tmp_path, monkeypatch):
    case = ["logistic", method, option]
    scheduler = "unused" if option == "cluster" else None
    monkeypatch.chdir(tmp_path)
    arguments = build_fit_arguments(case, scheduler)
    monkeypatch.setattr(storage, "MAX_LOADED_BYTES", 0)
    monkeypatch.delattr(Preprocessor, "fit_transform")
    monkeypatch.delattr(pipeline, "connect_to_scheduler")
    message = INVALID_PAIRS[method, option]
    with pytest.raises(InputError, match=message):
        fit_in_python(case, tmp_path, scheduler)
    for command in ("fit", "cv --jobs 1"):
        assert message in run_command(f"{command} {arguments} --out out", exit_code=2).stderr
    assert not (tmp_path / "out").exists()
