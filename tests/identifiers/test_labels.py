"""Normalization of class labels."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostfactor._data.name_matching import normalize_labels


def test_missing_labels_become_none():
    assert normalize_labels(["", " ", "NA", "n/a", None, np.nan, np.float32("nan"), pd.NA, pd.NaT]) == [None] * 9


def test_data_portal_placeholders_become_none():
    placeholders = ["[Not Available]", "[Discrepancy]", "'--", "--", "not reported", "Unknown", "missing: lab stock"]
    assert normalize_labels(["ill", *placeholders]) == ["ill", *[None] * 7]


@pytest.mark.parametrize(
    "labels", [["AA", "Aa", "aa"], ["Wt/wt", "wt/wt"], ["++", "+-", "--", "-"], ["1-2", "12", "1 2"], ["---", "+--"]]
)
def test_genotypes_signs_and_ranges_remain_distinct(labels):
    assert normalize_labels(labels) == labels


def test_case_and_punctuation_variants_are_merged():
    labels = ["ctrl", "ctrl", "ctrl.", "non-responder", "non responder", "Non_responder", "non responder"]
    assert normalize_labels(labels) == ["ctrl"] * 3 + ["non responder"] * 4


def test_real_classes_and_other_types_are_kept():
    labels = ["None", "null", "Na", 0, 1.5, False]
    assert normalize_labels(labels) == labels


@given(st.permutations(["sick", "Sick ", "sick", "not  well", "Not well", "gue\u0301ri", "gu\u00e9ri"]))
def test_canonical_spelling_is_independent_of_order(labels):
    assert sorted(normalize_labels(labels)) == ["Not well"] * 2 + ["gue\u0301ri"] * 2 + ["sick"] * 3
