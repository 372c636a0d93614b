"""Readers for expression data, sample metadata and gene sets, and writers for result files.

`formats` detects the format of a file and returns a `RawTable`, in most cases by parsing a grid of cells to which one
of the `layouts` may apply. `reader` converts every `RawTable` to a `Dataset` by the same steps.
"""
