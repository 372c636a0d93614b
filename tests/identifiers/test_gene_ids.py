"""Matching, merging and validation of gene names."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hostfactor._data.gene_ids import check_gene_names, is_summary_row, match_genes, merge_duplicate_genes
from hostfactor._data.view import View


@pytest.mark.parametrize(
    ("queries", "candidates", "expected"),
    [
        (["A", "B"], ["A", "B"], [0, 1]),
        (["B", "C", "A", "B"], ["A", "B"], [1, -1, 0, 1]),
        (["Tp53", "IL6 "], [" IL6", "TP53"], [1, 0]),
        (["ENSG00000141510.16"], ["x", "ENSG00000141510.17"], [1]),
        (["ENSG00000002586"], ["ENSG00000002586.20_PAR_Y", "ENSG00000002586.20"], [1]),
        (["AC000061.1"], ["AC000061.2"], [-1]),  # Not a version: these are two genes.
        (["dl"], ["Dl", "DL"], [-1]),
        (["dl", "Dl"], ["Dl"], [-1, 0]),
        (["dl", "Dl"], ["DL"], [-1, -1]),
        ([], ["A"], []),
    ],
)
def test_match_genes(queries, candidates, expected):
    assert match_genes(queries, candidates).tolist() == expected


@pytest.mark.parametrize(
    ("add", "expected"), [(True, [[4, 2], [5, 6], [np.nan, 7]]), (False, [[2, 2], [5, 6], [np.nan, 7]])]
)
def test_duplicates_are_merged_over_the_observed_values(add, expected):
    values = np.array([[1, 2, 3], [np.nan, 6, 5], [np.nan, 7, np.nan]], dtype=np.float32)
    merged = merge_duplicate_genes(values, ["B", "A", "B"], add=add)
    np.testing.assert_array_equal(merged.values, expected)
    assert merged.values.dtype == np.float32
    assert merged.genes == ["B", "A"]
    assert merged.indices.tolist() == [0, 1, 0]
    assert values[0].tolist() == [1, 2, 3]


@given(st.permutations(range(8)))
def test_merged_values_are_bitwise_independent_of_column_order(order):
    values = np.random.default_rng(0).normal(size=(5, 8))
    genes = np.array(list("AAAABBBC"))
    expected = merge_duplicate_genes(values, list(genes), add=False)
    merged = merge_duplicate_genes(values[:, order], list(genes[order]), add=False)
    np.testing.assert_array_equal(merged.values[:, np.argsort(merged.genes)], expected.values)


def test_values_without_duplicates_are_not_copied():
    values = np.ones((2, 2))
    assert merge_duplicate_genes(values, ["A", "B"], add=True).values is values


def test_diagnostics_list_duplicates_and_dates():
    duplicates, dates = check_gene_names(["A", "A", "1-Mar", "Sep-02", "2021-09-02", "MARCH1", "SEPT2", "DEC1", "7157"])
    assert duplicates.code == "duplicate_genes_merged"
    assert "'A'" in duplicates.message
    assert dates.code == "date_like_gene_names"
    assert "dates: '1-Mar', '2021-09-02', 'Sep-02'." in dates.message
    assert check_gene_names(["MARCH1", "NA"]) == []


def test_summary_rows():
    assert all(map(is_summary_row, ["__no_feature", "no_feature", "X__ambiguous", "N_unmapped", "Total"]))
    assert not any(map(is_summary_row, ["SUMO1", "NA", "MAX"]))


@pytest.mark.parametrize("add", [True, False])
def test_sparse_duplicates_ignore_missing_values(add):
    values = sparse.csr_array(np.array([[1, np.nan, 2], [np.nan, np.nan, 0]], np.float32))
    merged = View(values, genes=["A", "A", "B"]).merge_duplicate_genes(add=add).load_values()
    np.testing.assert_array_equal(merged.toarray(), [[1, 2], [np.nan, 0]])
