"""The encoding of covariates and predictors, which is decided in training and applied to each value alone."""

import numpy as np
import pytest

from hostfactor._data.metadata import MetadataColumn
from hostfactor._preprocessing.covariates import CovariateEncoder


@pytest.mark.parametrize(
    ("training_values", "new_values", "expected_missing"),
    [
        (list(range(30, 85)), [99, 31, 40, 999, -99], [999, -99]),
        ([*range(20, 45), 99], [99, 30, 70], [99]),
        ([f"{number}%" for number in range(5, 46)], ["12%", "12", "80 %", "NA"], ["NA"]),
        (["+", "--", "++"] * 9, ["--", "+", "?"], ["?"]),
        (["None", "steroid"] * 9, [None, "None", " Steroid"], [None]),
    ],
)
def test_value_is_encoded_the_same_alone_and_with_others(training_values, new_values, expected_missing):
    encoder = CovariateEncoder.fit(MetadataColumn.from_values("variable", training_values))
    design = encoder.transform(new_values)
    np.testing.assert_array_equal(design, np.vstack([encoder.transform([value]) for value in new_values]))
    assert [value for value, row in zip(new_values, design, strict=True) if np.isnan(row).any()] == expected_missing
