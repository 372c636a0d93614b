"""Matching of rewritten sample ids."""

import pytest

from hostfactor._data.sample_ids import match_samples


@pytest.mark.parametrize(
    ("first_id", "second_id"),
    [
        ("X12.a", "12-a"),
        ("TCGA.A1.01", "TCGA-A1-01"),
        ("day.1", "day 1"),
        ("7", "007"),
        ("X007", "7"),
        ("7.0", "7"),
        ("s1 ", "S1"),
        ("/lab/mapped/WT_1Aligned.sortedByCoord.out.bam", "WT_1"),
        ("GSM1.CEL.gz", "GSM1"),
        ("GSM1_liver", "GSM1"),
        ("D:\\runs\\s1.mzML", "s1"),
        ("D:\\runs\\s1.d", "s1.d"),
        ("D:\\runs\\s1", "s1"),
        ("TCGA.A1.0001.01A", "tcga-a1-0001"),
    ],
)
def test_rewritten_ids_match_symmetrically(first_id, second_id):
    assert match_samples([first_id], ["unrelated", second_id]).tolist() == [1]
    assert match_samples([second_id], ["unrelated", first_id]).tolist() == [1]


@pytest.mark.parametrize(
    ("queries", "candidates"),
    [
        (["A+"], ["A-"]),
        (["7"], ["07", "007"]),
        (["a.1"], ["a-1", "a 1"]),
        (["KO/1"], ["1"]),
        (["TCGA-A1-0001-01A"], ["TCGA-A1-0001-11A"]),
        (["TCGA-A1-0001"], ["TCGA-A1-0001-01A", "TCGA-A1-0001-11A"]),
        (["1.1"], ["1.10"]),
        (["P1 1"], ["P11"]),
        (["a/s.bam"], ["b/s.bam"]),
    ],
)
def test_ambiguous_ids_do_not_match(queries, candidates):
    assert match_samples(queries, candidates).tolist() == [-1]
