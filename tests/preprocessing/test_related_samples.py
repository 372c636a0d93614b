"""Detection of replicates and of repeated samples of one subject."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from hostfactor import FactorClassifier, InputError, cross_validate
from hostfactor._data.dataset import Dataset
from hostfactor._data.groups import merge_groups
from hostfactor._data.metadata import MetadataColumn
from hostfactor._data.view import View
from hostfactor._io.metadata import get_column_names, parse_column
from hostfactor._io.reader import read_dataset
from hostfactor._preprocessing import preprocessor
from hostfactor._preprocessing.preprocessor import Preprocessor
from hostfactor._preprocessing.related_samples import (
    AMBIGUOUS_CLUSTERS_CODE,
    REPLICATES_CODE,
    SEARCH_SKIPPED_CODE,
    SUBTYPES_CODE,
)
from hostfactor._preprocessing.similarity import (
    RIDGE_PENALTY,
    compute_cosine_similarity,
    compute_held_out_r2,
    compute_partial_correlations,
    compute_precision,
    find_cluster_codes,
)
from hostfactor._settings import Settings
from hostfactor._simulation import make_factor_data
from hostfactor.bundled import influenza

COHORTS_WITHOUT_REPEATS = [
    "breast_vdx",
    "cns_pomeroy",
    "leukemia_golub",
    "lupus_3",
    "multi_nutrimouse",
    "sarcoma_nakayama",
    "tb_gse19439",
    "tb_hiv",
]


def fit_training_data(X, y, groups=None, sample_ids=None, **annotations):
    dataset = Dataset(
        [View(np.asarray(X), sample_ids=sample_ids)],
        outcomes=[MetadataColumn.from_values("y", list(y))],
        annotations=[MetadataColumn.from_values_lenient(name, list(values)) for name, values in annotations.items()],
        groups=groups,
    )
    return Preprocessor.fit_transform(dataset, Settings())


def detect_groups(X, y, **options):
    """Return the group code that preprocessing assigns to each sample."""
    groups = fit_training_data(X, y, **options).groups
    return np.arange(len(y)) if groups is None else groups


def compute_pair_recall(groups, subjects):
    """Compute the fraction of the pairs of samples of one subject that are in the same group."""
    is_same_subject = (subjects[:, None] == subjects) & ~np.eye(len(subjects), dtype=bool)
    return np.mean((groups[:, None] == groups)[is_same_subject])


def make_repeated_measures(n_subjects, n_visits, subject_variance):
    """Generate values, a label that depends only on the subject, and the subject of each sample."""
    subjects = np.repeat(np.arange(n_subjects), n_visits)
    visit_effects = make_factor_data(len(subjects), 600, 5, density=0.2).X
    subject_effects = np.random.default_rng(0).normal(size=(n_subjects, 600))[subjects]
    X = visit_effects * np.sqrt(1 - subject_variance) + np.sqrt(subject_variance) * subject_effects
    return X, subjects % 2, subjects


@pytest.mark.parametrize(
    ("n_subjects", "n_visits", "subject_variance"),
    [(6, 2, 0.95), (30, 2, 0.4), (8, 3, 0.5), (15, 10, 0.4), (14, 8, 0.99), (30, 20, 0.2)],
)
def test_subjects_are_detected_from_the_values_alone(n_subjects, n_visits, subject_variance):
    X, y, subjects = make_repeated_measures(n_subjects, n_visits, subject_variance)
    groups = detect_groups(X, y)
    assert compute_pair_recall(groups, subjects) == 1
    assert groups.max() + 1 >= 0.9 * n_subjects


def test_influenza_subjects_are_detected_with_or_without_their_column():
    X, metadata = influenza()
    subjects = metadata["subject"].factorize()[0]
    y = np.random.default_rng(0).permutation(np.arange(17) % 2)[subjects]
    assert compute_pair_recall(detect_groups(X, y), subjects) > 0.95
    groups = detect_groups(X, y, hours=metadata["hours"], sex=metadata["sex"], arbitrary_name=subjects + 100)
    assert compute_pair_recall(groups, subjects) == 1
    assert groups.max() + 1 >= 16


def test_rounded_duplicates_are_detected_among_unrelated_samples(cohort):
    groups = detect_groups(np.vstack([cohort.X, cohort.X[:3].round(1)]), [*cohort.y, *cohort.y[:3]])
    assert groups[:3].tolist() == groups[-3:].tolist()
    assert groups.max() + 1 == 120


@pytest.mark.parametrize(
    ("n_classes", "class_size", "class_variance"), [(2, 30, 0.9), (10, 6, 0.5), (10, 6, 0.98), (20, 3, 0.9)]
)
def test_members_of_a_class_are_not_grouped(n_classes, class_size, class_variance):
    X, _, class_codes = make_repeated_measures(n_classes, class_size, class_variance)
    labels = [f"class{code}" for code in class_codes]
    assert detect_groups(X, labels, class_code=class_codes).max() + 1 == len(X)


def detect_codes(X, y, **annotations):
    """Return the codes of the diagnostics of preprocessing."""
    return {diagnostic.code for diagnostic in fit_training_data(X, y, **annotations).preprocessor.diagnostics}


@pytest.mark.parametrize(("n_subtypes", "n_program_genes"), [(6, 100), (6, 30), (4, 60)])
def test_clusters_that_differ_only_in_their_own_genes_are_subtypes(n_subtypes, n_program_genes):
    X, y, subtypes = make_repeated_measures(n_subtypes, 20, 0)
    X += 2 * (np.arange(600) // n_program_genes == subtypes[:, None])
    assert AMBIGUOUS_CLUSTERS_CODE not in detect_codes(X, y)
    assert detect_groups(X, y).max() + 1 == len(X)


@pytest.mark.parametrize(("n_clusters", "size", "variance"), [(6, 20, 0.4), (4, 30, 0.8), (5, 24, 0.2)])
def test_few_large_clusters_that_differ_in_all_genes_are_ambiguous_without_a_column(n_clusters, size, variance):
    X, y, codes = make_repeated_measures(n_clusters, size, variance)
    assert AMBIGUOUS_CLUSTERS_CODE in detect_codes(X, y)
    assert detect_codes(X, y, histology=codes) & {AMBIGUOUS_CLUSTERS_CODE, SUBTYPES_CODE} == {SUBTYPES_CODE}


def test_six_subtypes_are_predicted_and_their_column_is_reported_as_a_confounder():
    X, y, codes = make_repeated_measures(6, 20, 0.4)
    metrics = cross_validate(FactorClassifier(), X, y, sheet={"histology": codes}, n_folds=3, jobs=1).metrics["y"]
    assert metrics["auc"] > 0.99
    assert metrics["within"]["histology"]["may_explain_it"]


@pytest.mark.parametrize("subtype_variance", [0.2, 0.9])
@pytest.mark.parametrize("sizes", [[40] * 3, [24] * 5, [16] * 6, [25] * 10, [60, 20, 15, 10, 10, 5]])
def test_large_subtypes_are_not_grouped_with_or_without_their_column(sizes, subtype_variance):
    X, y, subtypes = make_repeated_measures(len(sizes), sizes, subtype_variance)
    assert detect_groups(X, y).max() + 1 == len(X)
    assert detect_groups(X, y, histology=[f"type{code}" for code in subtypes]).max() + 1 == len(X)


@pytest.mark.parametrize(("n_clusters", "size", "cluster_variance"), [(10, 10, 0.3), (6, 8, 0.99), (8, 20, 0.4)])
def test_clusters_that_may_be_subjects_or_subtypes_raise_only_if_the_accuracy_depends_on_it(
    n_clusters, size, cluster_variance
):
    X, y, codes = make_repeated_measures(n_clusters, size, cluster_variance)
    with pytest.raises(InputError, match=f"form {n_clusters} clusters.*--group COLUMN.*--no-group"):
        cross_validate(FactorClassifier(), X, y)
    with pytest.raises(InputError, match=r"--group ward .*--no-group"):
        cross_validate(FactorClassifier(), X, y, sheet={"ward": codes})
    np.testing.assert_array_equal(detect_groups(X, y, groups=codes.tolist()), codes)
    assert detect_groups(X, y, groups=list(range(len(X)))).max() + 1 == len(X)
    assert detect_groups(X, np.arange(len(X)) % 2).max() + 1 == len(X)


def test_ambiguous_clusters_stop_the_choice_of_a_threshold_but_not_a_fit():
    X, y, _ = make_repeated_measures(6, 8, 0.99)
    with pytest.raises(InputError, match="--group COLUMN"):
        FactorClassifier(sensitivity=0.8).fit(X, y)
    with pytest.warns(UserWarning, match="form 6 clusters"):
        assert FactorClassifier().fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("id_format", ["P{subject:02}_T{visit}", "day{visit}-donor{subject}", "p{subject}v{visit}"])
def test_few_subjects_with_many_samples_are_detected_by_their_sample_ids(id_format):
    X, y, subjects = make_repeated_measures(6, 20, 0.4)
    sample_ids = [id_format.format(subject=subject, visit=row % 20) for row, subject in enumerate(subjects)]
    np.testing.assert_array_equal(detect_groups(X, y, sample_ids=sample_ids), subjects)
    np.testing.assert_array_equal(detect_groups(X, y, source=[f"Pt {subject}" for subject in subjects]), subjects)


def test_parts_of_sample_ids_group_only_samples_that_are_alike(cohort):
    X, _, subjects = make_repeated_measures(20, 3, 0.15)
    sample_ids = [f"W{subject}_{row % 3}" for row, subject in enumerate(subjects)]
    np.testing.assert_array_equal(detect_groups(X, np.arange(60) % 3, sample_ids=sample_ids), subjects)
    unrelated_ids = [f"W{row // 3}_{row % 3}" for row in range(120)]
    assert detect_groups(cohort.X, cohort.y, sample_ids=unrelated_ids).max() + 1 == 120


def test_real_visits_are_detected_by_their_sample_ids(shared_data):
    directory = shared_data / "sets" / "multi_pregnancy"
    dataset = read_dataset(directory / "expression.tsv.gz", directory / "samples.tsv")
    subjects = np.unique(parse_column(dataset, "subject"), return_inverse=True)[1]
    groups = detect_groups(dataset.views[0].values, subjects % 2, sample_ids=dataset.get_sample_ids())
    assert compute_pair_recall(groups, subjects) == 1
    assert groups.max() + 1 >= 16  # Two women have the same values in the source.


def test_faint_real_visits_that_leak_the_outcome_are_grouped_from_the_values_alone(shared_data):
    directory = shared_data / "sets" / "multi_pregnancy"
    dataset = read_dataset(directory / "expression.tsv.gz", directory / "samples.tsv")
    subjects = np.unique(parse_column(dataset, "subject"), return_inverse=True)[1]
    labelings = [np.random.default_rng(seed).permutation(np.arange(17) % 2)[subjects] for seed in range(5)]
    recalls = [compute_pair_recall(detect_groups(dataset.views[0].values, y), subjects) for y in labelings]
    assert np.median(recalls) > 0.9


def test_fainter_pairs_are_grouped_in_a_study_that_has_many_certain_ones():
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(120), [2] * 20 + [1] * 100)
    subject_variances = np.where(subjects < 14, 0.6, 0.25)[:, None]
    X = np.sqrt(subject_variances) * rng.normal(size=(120, 1000))[subjects]
    X += np.sqrt(1 - subject_variances) * rng.normal(size=X.shape)
    groups = detect_groups(X, np.arange(140) % 2)
    assert compute_pair_recall(groups, subjects) == 1
    assert groups.max() + 1 == 120


def test_subjects_are_detected_within_subtypes():
    X, _, subjects = make_repeated_measures(30, 4, 0.3)
    X += 2 * np.random.default_rng(1).normal(size=(6, 600))[subjects % 6]
    groups = detect_groups(X, np.random.default_rng(0).permutation(np.arange(30) % 2)[subjects])
    assert compute_pair_recall(groups, subjects) == 1
    assert groups.max() + 1 >= 27


def test_technical_replicates_of_a_few_subjects_are_detected():
    subjects = np.repeat(np.arange(92), [1] * 80 + [2] * 10 + [5, 8])
    rng = np.random.default_rng(0)
    X = rng.normal(8, 1, (92, 600))[subjects] + rng.normal(0, 0.1, (len(subjects), 600))
    y = subjects % 2
    groups = detect_groups(X, y)
    assert compute_pair_recall(groups, subjects) == 1
    assert groups.max() + 1 == 92


def test_declared_groups_are_extended_only_by_exact_duplicates():
    X, metadata = influenza()
    subjects = metadata["subject"].factorize()[0]
    np.testing.assert_array_equal(detect_groups(X, metadata["label"], groups=subjects.tolist()), subjects)

    X, y, _ = make_repeated_measures(30, 2, 0.99)
    X[59] = X[0]
    groups = detect_groups(X, y, groups=[0, 0, *range(2, 60)])
    assert groups.max() + 1 == 58
    assert groups[59] == groups[0]


def test_tcga_samples_of_one_patient_are_grouped(cohort):
    sample_ids = [f"TCGA-AB-{1000 + row // 2}-{'01A' if row % 2 else '06A'}" for row in range(120)]
    dataset = Dataset([View(cohort.X.to_numpy(), sample_ids=sample_ids)])
    np.testing.assert_array_equal(Preprocessor.fit_transform(dataset, Settings()).groups, np.arange(120) // 2)


def test_column_unrelated_to_the_genes_groups_no_samples(cohort):
    assert detect_groups(cohort.X, cohort.y, ward=np.arange(120) // 3).max() + 1 == 120


@pytest.mark.parametrize("name", ["donor", "orig.ident"])
def test_subject_column_is_detected_when_not_all_samples_can_be_compared(monkeypatch, name):
    monkeypatch.setattr(preprocessor, "MAX_COMPARED_SAMPLES", 80)
    X, y, subjects = make_repeated_measures(10, 30, 0.3)
    np.testing.assert_array_equal(detect_groups(X, y, **{name: subjects}), subjects)


def test_many_single_cells_are_searched_only_by_their_metadata(monkeypatch):
    monkeypatch.setattr(preprocessor, "MAX_COMPARED_CELLS", 80)
    logs, y, donors = make_repeated_measures(10, 30, 0.5)
    counts = np.random.default_rng(0).poisson(2 ** (logs.clip(max=3) - 1))
    assert SEARCH_SKIPPED_CODE in detect_codes(counts, y)
    assert SEARCH_SKIPPED_CODE not in detect_codes(logs, y)
    np.testing.assert_array_equal(detect_groups(counts, y, library=donors), donors)


def test_replicates_are_reported_unless_every_sample_has_its_own_group():
    X, y, _ = make_repeated_measures(20, 2, 0.9)
    assert any("40 samples look like replicates" in message for message in FactorClassifier().fit(X, y).notices_)
    assert REPLICATES_CODE not in detect_codes(X, y, groups=list(range(40)))


@pytest.mark.slow
@pytest.mark.parametrize("name", COHORTS_WITHOUT_REPEATS)
def test_real_cohorts_without_repeats_are_not_grouped(shared_data, name):
    directory = shared_data / "sets" / name
    dataset = read_dataset(directory / "expression.tsv.gz", directory / "samples.tsv")
    annotations = {column: parse_column(dataset, column) for column in get_column_names(dataset)}
    labels = annotations.pop("label")
    groups = detect_groups(dataset.views[0].values, labels, **annotations)
    assert np.mean(np.bincount(groups)[groups] > 1) < 0.05


@pytest.mark.parametrize("role", ["cohorts", "covariates"])
def test_removed_cohort_effects_do_not_make_samples_look_related(role):
    rng = np.random.default_rng(0)
    cohorts = np.arange(120) // 30
    y = rng.random(120) < np.array([0.1, 0.3, 0.7, 0.9])[cohorts]
    X = make_factor_data(120, 600, 5, density=0.2).X + 8 + np.outer(y, rng.normal(0, 0.3, 600))
    X += rng.normal(0, 1, (4, 600))[cohorts]
    column = MetadataColumn.from_values("cohort", [f"study{code}" for code in cohorts])
    roles = {role: column if role == "cohorts" else [column]}
    dataset = Dataset([View(X)], outcomes=[MetadataColumn.from_values("y", y.tolist())], **roles)
    assert Preprocessor.fit_transform(dataset, Settings()).groups is None


def test_two_halves_of_a_tiny_study_are_not_taken_for_two_subjects():
    rng = np.random.default_rng(0)
    X = rng.normal(8, 1, (6, 1000)) + np.outer([0, 0, 0, 1, 1, 1], rng.normal(0, 2, 1000))
    assert len(set(detect_groups(X, np.arange(6) % 2))) == 6


def detect_groups_in_batches(X, batch_size):
    """Add effects of consecutive batches to `X`, and return the groups that are found with the batch as a covariate."""
    rng = np.random.default_rng(1)
    batches = np.arange(len(X)) // batch_size
    dataset = Dataset(
        [View(X + rng.normal(0, 0.7, X.shape)[batches])],
        outcomes=[MetadataColumn.from_values("y", (rng.permutation(len(X)) % 2).tolist())],
        covariates=[MetadataColumn.from_values("batch", [f"batch{code}" for code in batches])],
    )
    return Preprocessor.fit_transform(dataset, Settings()).groups


@pytest.mark.parametrize(("n_batches", "batch_size"), [(2, 3), (10, 3), (8, 4), (20, 2)])
def test_small_batches_are_not_taken_for_replicates(n_batches, batch_size):
    X = make_factor_data(n_batches * batch_size, 1000, 4, density=0.15).X
    assert detect_groups_in_batches(X, batch_size) is None


def test_small_batches_do_not_hide_the_subjects_that_span_them():
    rng = np.random.default_rng(0)
    subjects = rng.permutation(36) // 2
    X = make_factor_data(36, 1000, 4, density=0.15).X + rng.normal(0, 1, (18, 1000))[subjects]
    groups = detect_groups_in_batches(X, 6)
    assert len(set(groups)) == 18
    assert compute_pair_recall(groups, subjects) == 1


def test_samples_that_share_a_pattern_of_rare_mutations_are_not_grouped():
    calls = 1.0 * (np.random.default_rng(0).random((300, 40)) < 0.03)
    assert detect_groups(calls, calls[:, :5].any(axis=1)).max() + 1 == 300


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tb_gse19491_sig353", "sepsis_gse185263"])
def test_real_columns_of_diseases_and_sites_are_not_subjects(shared_data, name):
    directory = shared_data / "sets" / name
    dataset = read_dataset(directory / "expression.tsv.gz", directory / "samples.tsv")
    annotations = {column: parse_column(dataset, column) for column in get_column_names(dataset)}
    labels = annotations.pop("label")
    assert np.bincount(detect_groups(dataset.views[0].values, labels, **annotations)).max() <= 3


@given(seed=st.integers(0, 1000))
def test_closed_form_held_out_r2_matches_refitting(seed):
    rng = np.random.default_rng(seed)
    similarity = compute_cosine_similarity(rng.normal(size=(15, 40)))
    y = rng.normal(size=(15, 1))
    clusters = rng.integers(0, 6, 15)
    kernel = similarity + 1
    regularized_kernel = kernel + RIDGE_PENALTY * np.eye(15)

    def compute_refitted_r2(folds):
        residuals = []
        for fold in np.unique(folds):
            test_mask = folds == fold
            coefficients = np.linalg.solve(regularized_kernel[np.ix_(~test_mask, ~test_mask)], y[~test_mask])
            residuals.append(y[test_mask] - kernel[np.ix_(test_mask, ~test_mask)] @ coefficients)
        return 1 - np.sum(np.vstack(residuals) ** 2) / np.sum(y**2)

    cluster_rows = [np.flatnonzero(clusters == cluster) for cluster in np.unique(clusters)]
    expected = [compute_refitted_r2(np.arange(15)), compute_refitted_r2(clusters)]
    precision = compute_precision(similarity)
    assert [compute_held_out_r2(precision, groups, y) for groups in ([], cluster_rows)] == pytest.approx(expected)


def test_partial_correlation_is_the_geometric_mean_of_two_ridge_weights():
    similarity = compute_cosine_similarity(make_factor_data(12, 60, 3, density=0.5).X)
    kernel = similarity + RIDGE_PENALTY * np.eye(12) + 1
    weights = np.eye(12)
    for row in range(12):
        others = np.arange(12) != row
        weights[row, others] = np.linalg.solve(kernel[np.ix_(others, others)], kernel[others, row])
    expected = np.sign(weights) * np.sqrt(weights * weights.T)
    np.testing.assert_allclose(compute_partial_correlations(compute_precision(similarity)), expected, atol=1e-5)


@given(sizes=st.lists(st.integers(2, 6), min_size=8, max_size=12), seed=st.integers(0, 1000))
def test_clusters_of_different_sizes_and_tightness_are_recovered(sizes, seed):
    rng = np.random.default_rng(seed)
    expected_codes = np.repeat(np.arange(len(sizes)), sizes)
    noise = rng.uniform(0.1, 1.5, (len(sizes), 1))[expected_codes] * rng.normal(size=(len(expected_codes), 2000))
    codes = find_cluster_codes(compute_cosine_similarity(rng.normal(size=(len(sizes), 2000))[expected_codes] + noise))
    np.testing.assert_array_equal(codes[:, None] == codes, expected_codes[:, None] == expected_codes)


@given(st.lists(st.lists(st.integers(0, 11), min_size=1, max_size=3), max_size=8))
def test_merged_groups_are_the_connected_components(clusters):
    groups = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 1, 1])
    is_connected = groups[:, None] == groups
    for cluster in clusters:
        is_connected[np.ix_(cluster, cluster)] = True
    np.testing.assert_array_equal(merge_groups(groups, clusters), connected_components(is_connected)[1])
