"""Accessors and assertions for the datasets that the readers return."""

import numpy as np


def get_values(dataset):
    return dataset.views[0].values


def get_genes(dataset):
    return dataset.views[0].genes


def get_diagnostic_codes(dataset):
    return [diagnostic.code for diagnostic in dataset.source.diagnostics]


def get_diagnostic_message(dataset, code):
    """Return the message of the only diagnostic with `code`."""
    (message,) = [diagnostic.message for diagnostic in dataset.source.diagnostics if diagnostic.code == code]
    return message


def assert_view_equal(dataset, *, values, sample_ids=None, genes=None):
    """Compare the float32 values of the first view exactly, and its ids if they are given."""
    np.testing.assert_array_equal(get_values(dataset), np.asarray(values, np.float32), strict=True)
    if sample_ids is not None:
        assert dataset.get_sample_ids() == sample_ids
    if genes is not None:
        assert get_genes(dataset) == genes
