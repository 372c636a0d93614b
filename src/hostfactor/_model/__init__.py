"""The fitted model: its types, the scoring of new samples, alignment to other platforms, tables and serialization."""
