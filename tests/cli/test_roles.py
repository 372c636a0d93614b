"""The assignment of roles to metadata columns."""

import numpy as np
import pandas as pd

from hostfactor._io.reader import read_dataset
from hostfactor.cli._options import ColumnOptions
from hostfactor.cli._roles import assign_roles


def test_columns_without_a_role_become_annotations(tmp_path):
    sample_ids = list("abcdef")
    expression = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 6)), list("ABCDEFGHI"), sample_ids)
    expression.to_csv(tmp_path / "x.csv")
    columns = {"status": list("xyxyxy"), "age": [31, 45, "old", 52, 28, 60], "site": list("ppqqrr"), "bmi": "#DIV/0!"}
    pd.DataFrame(columns, pd.Index(sample_ids, name="sample")).to_csv(tmp_path / "metadata.csv")

    dataset = read_dataset(tmp_path / "x.csv", tmp_path / "metadata.csv")
    dataset, _ = assign_roles(dataset, ColumnOptions(outcome=["Status"]))

    annotations = dataset.take_rows(np.array([1, 2])).annotations
    values = {column.name: column.values for column in annotations if column.name != "sample"}
    assert values == {"age": [45, None], "site": ["p", "q"]}
