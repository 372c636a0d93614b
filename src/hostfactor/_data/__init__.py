"""Datasets, identifiers, and the chunked linear operator through which a fit reads the data."""
