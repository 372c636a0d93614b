"""Tests of networks, genes and cell scores for association with the outcomes.

`analysis.estimate_associations` is the entry point, and `results` has the types that it returns. `design` encodes an
outcome as contrasts, which `linear` or, for a time to an event, `cox` estimates in many features at once.
"""
