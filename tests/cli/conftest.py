import shutil

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory, cohort):
    directory = tmp_path_factory.mktemp("inputs")
    cohort.X.T.rename_axis("gene").to_csv(directory / "x.tsv", sep="\t")
    cohort.new_X[:30].iloc[:, ::-1].to_csv(directory / "new.csv.gz")
    metadata = pd.DataFrame({"status": cohort.y, "level": cohort.level, "site": np.arange(120) % 3 + 1})
    metadata.iloc[::-1].rename_axis("sample").to_csv(directory / "metadata.csv")
    return directory


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, input_directory):
    """Change to a temporary directory that contains x.tsv, new.csv.gz and metadata.csv.

    Unless a test gives --jobs, the folds run in this process, because a worker's start costs more than they do.
    """
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
