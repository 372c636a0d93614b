"""Fits with an atlas or with gene sets as the prior."""

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone

import hostfactor
from hostfactor import FactorClassifier, FactorModel, InputError
from hostfactor._data.gene_ids import load_gene_id_tables
from hostfactor._inference.guide_selection import Guides, add_gene_sets, select_networks
from hostfactor._model.atlas import Atlas, NetworkLabel
from hostfactor.bundled import influenza
from tests.support.command_line import read_tsv, run_command

N_GENES = 600
MODULE_SIZE = 30
GENES = np.array([f"g{index}" for index in range(N_GENES)])
# Module k has the genes from k × MODULE_SIZE, of which every fifth is repressed.
LOADINGS = np.kron(np.eye(7, N_GENES // MODULE_SIZE), np.where(np.arange(MODULE_SIZE) % 5, 1.0, -1.0))
# The reference study has modules 0 to 5. The cohort lacks modules 4 and 5, and has module 6.
REFERENCE_MODULES = [0, 1, 2, 3, 4, 5]
COHORT_MODULES = [0, 1, 2, 3, 6]
INTERFERON_ID = "blood_018"


def simulate(loadings, n_samples, seed=0):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_samples, len(loadings)))
    values = 8 + scores @ loadings + rng.normal(size=(n_samples, loadings.shape[1]))
    return pd.DataFrame(values, [f"s{index}" for index in range(n_samples)], GENES[: loadings.shape[1]]), scores


def find_factors(model, modules):
    """Return the factor of each module, and their absolute correlations."""
    correlation = np.corrcoef(LOADINGS[modules], model.components_[:, :N_GENES])[: len(modules), len(modules) :]
    return np.abs(correlation).argmax(axis=1), np.abs(correlation).max(axis=1)


def get_module_ids(model, modules=COHORT_MODULES):
    return [model.atlas_ids_[factor] for factor in find_factors(model, modules)[0]]


def get_diagnostic_codes(model):
    return {diagnostic.code for diagnostic in model.model_.fit_record.diagnostics}


@pytest.fixture(scope="module")
def reference():
    return FactorModel().fit(simulate(LOADINGS[REFERENCE_MODULES], 200, seed=1)[0])


@pytest.fixture(scope="module")
def X():
    return simulate(LOADINGS[COHORT_MODULES], 60)[0]


@pytest.fixture(scope="module")
def guided(reference, X):
    return FactorModel(atlas=reference).fit(X)


@pytest.fixture(scope="module")
def blood():
    return influenza()[0].sample(30, random_state=0)


def test_known_networks_keep_their_identity_and_sign(reference, guided):
    reference_factors, _ = find_factors(reference, COHORT_MODULES[:4])
    factors, correlations = find_factors(guided, COHORT_MODULES)
    assert guided.n_factors_ == len(COHORT_MODULES)
    assert correlations.min() > 0.9
    assert guided.atlas_ids_[factors[4]] is None
    for factor, reference_factor in zip(factors[:4], reference_factors, strict=True):
        assert guided.atlas_ids_[factor].endswith(f":factor_{reference_factor + 1}")
        assert guided.components_[factor] @ reference.components_[reference_factor] > 0


def test_atlas_recovers_more_networks_than_there_are_samples():
    loadings = np.kron(np.eye(20), np.ones(MODULE_SIZE))
    atlas = Atlas(list(GENES), loadings.astype(np.float32), [NetworkLabel(str(index)) for index in range(20)])
    X, scores = simulate(loadings, 14)
    model = FactorModel(atlas=atlas).fit(X)
    modules = [int(atlas_id) for atlas_id in model.atlas_ids_ if atlas_id is not None]
    assert len(modules) >= 15
    estimates = model.transform(X)[:, model.model_.factors.is_guided]
    assert np.diag(np.corrcoef(estimates.T, scores[:, modules].T), len(modules)).mean() > 0.9


def test_cohort_adapts_a_network(reference):
    loadings = LOADINGS[COHORT_MODULES].copy()
    loadings[0, :6] = 0
    loadings[0, -6:] = 1.2
    model = FactorModel(atlas=reference).fit(simulate(loadings, 80)[0])
    (factor,), _ = find_factors(model, [0])
    assert model.atlas_ids_[factor] is not None
    assert np.sum(model.support_[factor] != (loadings[0] != 0)) <= 2
    assert np.abs(model.components_[factor, :6]).mean() < 0.35


def test_ids_pass_through_a_chain_of_models(guided):
    model = FactorModel(atlas=guided).fit(simulate(LOADINGS[COHORT_MODULES], 40, seed=2)[0])
    assert get_module_ids(model)[:4] == get_module_ids(guided)[:4]
    assert len(set(model.atlas_ids_) - {None}) == 5


def test_saved_model_does_not_need_its_atlas(reference, guided, X, tmp_path):
    reference.save(tmp_path / "atlas.npz")
    FactorModel(atlas=tmp_path / "atlas.npz").fit(X).save(tmp_path / "model.npz")
    (tmp_path / "atlas.npz").unlink()
    loaded = hostfactor.load(tmp_path / "model.npz")
    assert loaded.atlas_ids_ == guided.atlas_ids_
    np.testing.assert_allclose(loaded.transform(X), guided.transform(X))


def test_loaded_model_needs_its_prior_again_for_a_refit(guided, X, tmp_path):
    guided.save(tmp_path / "model.npz")
    with pytest.raises(InputError, match="only a description of its atlas"):
        hostfactor.load(tmp_path / "model.npz").fit(X)


def test_clone_keeps_a_fitted_atlas(guided, X):
    assert clone(guided).fit(X).atlas_ids_ == guided.atlas_ids_


def test_unsupported_atlas_changes_nothing(reference, X):
    renamed = X.set_axis(np.random.default_rng(0).permutation(GENES), axis=1)
    with pytest.warns(UserWarning, match="support none of the atlas"):
        model = FactorModel(atlas=reference).fit(renamed)
    np.testing.assert_array_equal(model.components_, FactorModel(atlas=None).fit(renamed).components_)


def test_replicability_does_not_repeat_the_prior():
    """A weak network enters with the atlas's loadings, but half of this cohort is too small to find it again."""
    loadings = LOADINGS[:2] * np.array([[2], [0.45]])
    atlas = Atlas(list(GENES), LOADINGS[:2].astype(np.float32), [NetworkLabel("strong"), NetworkLabel("weak")])
    model = FactorModel(atlas=atlas).fit(simulate(loadings, 30)[0])
    replicability = dict(zip(model.atlas_ids_, model.replicability_, strict=True))
    assert find_factors(model, [1])[1] > 0.8
    assert replicability["strong"] > 0.8
    assert replicability["weak"] < 0.5


def remove_values(X):
    return X.mask(np.random.default_rng(0).random(X.shape) < 0.1)


def convert_to_anndata(X, convert):
    return anndata.AnnData(convert(X.to_numpy()), obs=X[[]], var=X.T[[]])


@pytest.mark.parametrize(
    ("convert", "parameters"),
    [
        (remove_values, {}),
        (lambda X: convert_to_anndata(X, sparse.csr_matrix), {}),
        (lambda X: convert_to_anndata(X, lambda values: da.from_array(values, (20, -1))), {}),
        (lambda X: X, {"inference": "online"}),
        (lambda X: X, {"likelihood": "rank"}),
        (lambda X: (X / 1.5).round(), {"likelihood": "rank"}),
        (lambda X: X, {"n_factors": 5}),
    ],
    ids=["missing", "sparse", "chunked", "online", "rank", "ties", "fixed rank"],
)
def test_every_variational_fit_uses_the_atlas(reference, guided, X, convert, parameters):
    model = FactorModel(atlas=reference, **parameters).fit(convert(X))
    assert get_module_ids(model) == get_module_ids(guided)
    assert find_factors(model, COHORT_MODULES)[1].min() > 0.8


def test_partial_fit_uses_the_atlas(reference, guided, X):
    model = FactorModel(atlas=reference)
    for rows in (slice(45), slice(45, None)):
        assert get_module_ids(model.partial_fit(X[rows]))[:4] == get_module_ids(guided)[:4]


def test_cohorts_use_the_atlas(reference, guided, X):
    cohorts = np.arange(len(X)) % 2
    model = FactorModel(atlas=reference).fit(X.add(cohorts, axis=0), cohorts=cohorts)
    assert get_module_ids(model) == get_module_ids(guided)


def test_guided_factor_extends_to_a_view_that_the_atlas_lacks(reference, guided):
    X, scores = simulate(LOADINGS[COHORT_MODULES], 80)
    proteins = np.random.default_rng(1).normal(size=(80, 40))
    proteins[:, :10] += 1.5 * scores[:, :1]
    views = {"rna": X, "protein": pd.DataFrame(proteins, X.index).add_prefix("p")[:60]}
    model = FactorModel(atlas=reference).fit(views)
    assert get_module_ids(model) == get_module_ids(guided)
    protein_members = model.support_[find_factors(model, COHORT_MODULES)[0], N_GENES:]
    assert protein_members[0, :10].all()
    assert protein_members.sum() <= 11


@pytest.mark.filterwarnings("ignore:The cap of")
@pytest.mark.parametrize("max_factors", [1, 3])
def test_max_factors_counts_guided_factors(reference, X, max_factors):
    model = FactorModel(atlas=reference, max_factors=max_factors).fit(X)
    assert model.n_factors_ == max_factors
    assert any(model.atlas_ids_)


@pytest.mark.parametrize("parameters", [{"direct_genes": False}, {"panel_size": 10}])
def test_classifier_predicts_with_an_atlas(reference, parameters):
    X, scores = simulate(LOADINGS[COHORT_MODULES], 240)
    y = scores[:, 0] > 0
    assert FactorClassifier(atlas=reference, **parameters).fit(X[:40], y[:40]).score(X[40:], y[40:]) > 0.8


def test_half_sets_separate_modules_that_a_small_cohort_mixes():
    loadings = np.kron(np.eye(14, 20), np.ones(MODULE_SIZE))
    X, _ = simulate(1.5 * loadings, 24)
    is_given = np.arange(N_GENES) % 2 == 0
    prior_sets = {str(module): GENES[is_given & (row > 0)] for module, row in enumerate(loadings)}
    recovery = []
    for model in (FactorModel().fit(X), FactorModel(prior_sets=prior_sets).fit(X)):
        correlation = np.corrcoef(loadings[:, ~is_given], model.components_[:, ~is_given])[:14, 14:]
        recovery.append(np.abs(correlation).max(axis=1).mean())
    assert recovery[1] > recovery[0] + 0.1, recovery


def test_only_a_supported_set_guides_a_factor(X):
    prior_sets = {"first": GENES[:15], "same genes": GENES[1:14], "absent": GENES[120:150], "unknown": ["x", "y", "z"]}
    model = FactorModel(prior_sets=prior_sets).fit(X)
    (factor,), _ = find_factors(model, [0])
    assert model.n_factors_ == len(COHORT_MODULES)
    assert model.model_.factors.is_guided.sum() == 1
    assert model.model_.factor_labels[factor].name == "first"
    assert model.atlas_ids_ == [None] * model.n_factors_
    assert model.support_[factor, 15:30].sum() >= 13
    assert np.mean(np.sign(model.components_[factor, :30]) == LOADINGS[0, :30]) == 1


def test_random_sets_change_nothing(X):
    rng = np.random.default_rng(0)
    prior_sets = {f"set {index}": rng.choice(GENES, 3 + index, replace=False) for index in range(60)}
    np.testing.assert_array_equal(
        FactorModel(prior_sets=prior_sets).fit(X).components_, FactorModel().fit(X).components_
    )


def test_set_names_the_atlas_network_that_it_matches(reference, guided, X):
    model = FactorModel(atlas=reference, prior_sets={"first": GENES[:15]}).fit(X)
    assert model.n_factors_ == len(COHORT_MODULES)
    assert get_module_ids(model) == get_module_ids(guided)
    assert model.model_.factor_labels[find_factors(model, [0])[0][0]].name == "first"


@settings(max_examples=30, deadline=None, derandomize=True)
@given(rank=st.integers(1, 40), density=st.floats(0.01, 1), seed=st.integers(0, 999))
def test_noise_supports_no_guide(rank, density, seed):
    rng = np.random.default_rng(seed)
    components = rng.normal(size=(rank, N_GENES)).astype(np.float32)
    loadings = (rng.normal(size=(30, N_GENES)) * (rng.random((30, N_GENES)) < density)).astype(np.float32)
    atlas = Atlas(list(GENES), loadings, [NetworkLabel(str(index)) for index in range(30)])
    gene_sets = {str(size): rng.choice(N_GENES, size, replace=False) for size in range(3, 100, 4)}
    assert not select_networks(atlas, components).labels
    assert not add_gene_sets(Guides.from_zeros(N_GENES), gene_sets, components).labels


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"atlas": "liver"}, "atlas must be .* got 'liver'"),
        ({"atlas": 3}, "atlas must be .* got 3"),
        ({"atlas": FactorModel()}, "an unfitted FactorModel"),
        ({"atlas": "blood"}, "shares fewer than 20 genes"),
        ({"atlas": "blood", "inference": "gibbs"}, "Only variational inference uses atlas"),
        ({"prior_sets": {"a": GENES[:9]}, "prior": "ibp"}, "Only variational inference uses prior_sets"),
        ({"prior_sets": {"a": ["TP53", "MDM2", "CDKN1A"]}}, "No set of prior_sets has 3 genes"),
        ({"prior_sets": {"a": "g1"}}, "the set 'a' must be a list of genes"),
        ({"prior_sets": {}}, "prior_sets must be"),
    ],
)
def test_unusable_prior_is_refused(X, parameters, message):
    with pytest.raises(InputError, match=message):
        FactorModel(**parameters).fit(X)


def test_blood_uses_the_bundled_atlas_by_default(blood):
    model = FactorModel().fit(blood)
    members = blood.columns[model.support_[model.atlas_ids_.index(INTERFERON_ID)]]
    assert {"IFIT1", "MX1", "ISG15"} <= set(members)
    assert "atlas_used" in get_diagnostic_codes(model)
    assert not any(FactorModel(atlas=None).fit(blood).atlas_ids_)


@pytest.mark.parametrize("table_name", ["by_entrez_id", "by_ensembl_id"])
def test_bundled_atlas_matches_other_id_types(blood, table_name):
    id_by_symbol = {gene.symbol: gene_id for gene_id, gene in getattr(load_gene_id_tables(), table_name).items()}
    renamed = blood.loc[:, blood.columns.isin(id_by_symbol)].rename(columns=id_by_symbol)
    assert INTERFERON_ID in FactorModel().fit(renamed).atlas_ids_


@pytest.mark.filterwarnings("ignore:No factor was found")
def test_bundled_atlas_finds_nothing_in_shuffled_blood(blood):
    shuffled = pd.DataFrame(np.random.default_rng(0).permuted(blood.to_numpy(), axis=0), columns=blood.columns)
    assert FactorModel().fit(shuffled).n_factors_ == 0


def test_another_tissue_is_left_alone_unless_the_atlas_is_requested(blood):
    """These data have blood's gene names and its interferon network, but neither its levels nor its cell types."""
    model = FactorModel().fit(blood)
    interferon = model.model_.factors.loadings[model.atlas_ids_.index(INTERFERON_ID)]
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40, 1)) * 2 * interferon + rng.normal(8, 1, (40, len(interferon)))
    X = pd.DataFrame(values, columns=model.model_.modeled_genes)
    assert not any(FactorModel().fit(X).atlas_ids_)
    assert INTERFERON_ID in FactorModel(atlas="blood").fit(X).atlas_ids_


@pytest.mark.slow
def test_command_line_takes_an_atlas_and_prior_sets(reference, guided, X, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference.save("atlas.npz")
    X.T.to_csv("expression.tsv", sep="\t")
    (tmp_path / "sets.gmt").write_text("\t".join(["my module", "na", *GENES[180:195]]), encoding="utf-8")
    run_command("fit expression.tsv --atlas atlas.npz --prior-sets sets.gmt --out results")
    networks = read_tsv("results/networks.tsv")
    assert set(networks["atlas_id"].dropna()) == set(guided.atlas_ids_) - {None}
    assert networks["name"].str.contains("my module").sum() == 1
