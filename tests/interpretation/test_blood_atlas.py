"""The bundled blood atlas, and its build."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from atlas.build import label_networks, merge_families
from atlas.cohorts import select_cohorts, summarize_cohort
from atlas.labels import REJECTED_KIND, read_label_table
from atlas.networks import MIN_COHERENCE, N_MARKERS, fit_shared_networks
from hostfactor import InputError
from hostfactor._model.blood_atlas import NETWORK_KINDS, load_bundled_atlas, read_atlas_file, write_atlas_file
from hostfactor.bundled import BLOOD_ATLAS_PATH

MODULE_SIZE = 30
PLATFORMS = ["x", "y", "z"] * 3


def test_bundled_atlas_is_small_and_has_every_label():
    blood_atlas = load_bundled_atlas()
    table = read_label_table().query("kind != @REJECTED_KIND")
    assert BLOOD_ATLAS_PATH.stat().st_size < 3e6
    assert [(label.id, label.name, label.kind) for label in blood_atlas.atlas.labels] == list(
        table[["name", "kind"]].itertuples()
    )
    assert set(table["kind"]) == set(NETWORK_KINDS)
    assert table["name"].is_unique
    assert np.median(blood_atlas.coherence, axis=1).min() >= MIN_COHERENCE
    for label, markers in zip(blood_atlas.atlas.labels, blood_atlas.markers, strict=True):
        named_genes = re.search(r"\((\w+), (\w+)\)", label.name)
        assert named_genes is None or set(named_genes.groups()) <= set(markers)


@pytest.mark.parametrize(
    ("gene", "atlas_id"),
    [
        ("FCGR3B", "blood_001"),
        ("VCAN", "blood_002"),
        ("CD8A", "blood_005"),
        ("KLRF1", "blood_006"),
        ("CD19", "blood_007"),
        ("JCHAIN", "blood_008"),
        ("ITGA2B", "blood_009"),
        ("ALAS2", "blood_010"),
        ("DEFA4", "blood_017"),
        ("IFIT1", "blood_018"),
        ("RPS4Y1", "blood_046"),
    ],
)
def test_textbook_marker_loads_most_on_its_permanent_id(gene, atlas_id):
    atlas = load_bundled_atlas().atlas
    assert atlas.labels[atlas.loadings[:, atlas.genes.index(gene)].argmax()].id == atlas_id


def test_cohorts_are_credited_and_the_reserved_ones_are_absent():
    cohorts = load_bundled_atlas().cohorts
    notice = (Path(__file__).parents[2] / "NOTICE").read_text()
    assert cohorts == select_cohorts().index.tolist()
    assert not {"fluvaccine_gse29619", "flu_gse30550"} & set(cohorts)
    assert all(accession in notice for accession in re.findall(r"GSE\d+", " ".join(cohorts).upper()))


@pytest.mark.parametrize(
    ("excluded", "expected"),
    [
        ("tb_hiv", {"tb_hiv"}),
        ("lupus_1", {"lupus_gse65391"}),
        ("burn_gse37069", {"burn_gse37069", "trauma_gse36809"}),
        ("tb_gse19491", {"tb_gse19439", "GSE107991", "GSE107992"}),
        ("tb_rnaseq_4cohorts", {"tb_gse19439", "GSE107991", "GSE107992", "GSE101705", "GSE112104"}),
    ],
)
def test_exclusion_extends_to_cohorts_that_share_people(excluded, expected):
    assert set(select_cohorts().index) - set(select_cohorts([excluded]).index) == expected


def test_unknown_cohort_cannot_be_excluded():
    with pytest.raises(InputError, match="'tb_hive'"):
        select_cohorts(["tb_hive"])


@pytest.fixture(scope="module")
def modules():
    """Return genes, and the disjoint modules among them: three shared ones, one of a platform and one of a cohort."""
    genes = load_bundled_atlas().atlas.genes[:600]
    return genes, [genes[start : start + MODULE_SIZE] for start in range(0, 5 * MODULE_SIZE, MODULE_SIZE)]


@pytest.fixture(scope="module")
def shared_networks(modules):
    """Fit nine cohorts, on platforms that each lack another third of the genes."""
    genes, members = modules
    rng = np.random.default_rng(0)
    summaries = []
    for index, platform in enumerate(PLATFORMS):
        logs = pd.DataFrame(rng.normal(8, 1, (50, len(genes))), columns=genes)
        for module, is_present in zip(members, [True, True, True, platform == "x", index == 1], strict=True):
            logs[module] += is_present * 1.5 * rng.normal(size=(50, 1))
        summaries.append(summarize_cohort(logs.drop(columns=genes[index % 3 :: 3]), str(index), platform))
    return fit_shared_networks(summaries, n_candidates=12)


def test_build_keeps_only_networks_of_several_platforms_and_covers_all_genes(modules, shared_networks):
    genes, members = modules
    assert shared_networks.genes.tolist() == genes
    recovered = [set(shared_networks.genes[loadings > loadings.max() / 2]) for loadings in shared_networks.loadings]
    assert sorted(map(sorted, recovered)) == members[:3]
    reliability = shared_networks.gene_statistics.reliability
    assert reliability[: 3 * MODULE_SIZE].min() > 0.55
    assert abs(reliability[5 * MODULE_SIZE :].mean()) < 0.1


def test_labels_follow_their_markers_and_survive_the_file(modules, shared_networks, tmp_path):
    genes, members = modules
    columns = {
        "name": ["second", "first", "absent", "third"],
        "kind": ["process", "cell type", "process", REJECTED_KIND],
        "parent": pd.Series([None] * 4, dtype=str).array,
        "markers": [members[1][:10], members[0][:10], ["ZZZ3", "ZYX"], members[2][:10]],
    }
    table = pd.DataFrame(columns, index=["id_1", "id_2", "id_3", "rejected_1"])
    built = label_networks(shared_networks, table, [])
    write_atlas_file(built, tmp_path / "atlas.npz")
    loaded = read_atlas_file(tmp_path / "atlas.npz")
    assert [(label.id, label.name) for label in loaded.atlas.labels] == [("id_1", "second"), ("id_2", "first")]
    assert set(loaded.markers[0]) <= set(members[1])
    assert set(np.array(genes)[loaded.atlas.gene_statistics.is_lineage_marker]) <= set(members[0])
    np.testing.assert_allclose(loaded.atlas.loadings, built.atlas.loadings, atol=0.002)


def test_parent_becomes_the_principal_axis_of_its_family():
    loadings = np.random.default_rng(0).random((4, N_MARKERS))
    correlation = np.eye(4) / 2 + 1 / 2
    merged = merge_families(loadings, correlation, np.array([-1, 0, 0, -1])) @ loadings
    eigenvalues, eigenvectors = np.linalg.eigh(loadings[:3].T @ correlation[:3, :3] @ loadings[:3])
    np.testing.assert_allclose(merged[0], np.abs(eigenvectors[:, -1]) * np.sqrt(eigenvalues[-1]))
    np.testing.assert_allclose(merged[1:3] @ merged[0], 0, atol=1e-9)
    np.testing.assert_array_equal(merged[3], loadings[3])
