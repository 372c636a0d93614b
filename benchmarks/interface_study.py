"""The simulated blood study of `benchmarks.interfaces`. Its data, files and models are created on first use."""

import os
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from hostfactor import FactorClassifier, load
from hostfactor._model.blood_atlas import load_blood_atlas
from hostfactor.bundled import GENE_SETS_DIRECTORY

COMMAND = str(Path(sys.executable).with_name("hostfactor"))
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
N_NETWORKS = 25
N_PROTEINS = 100
# The mean log2 counts of the genes range over this interval.
LOG_COUNT_RANGE = (3, 12)


class Study:
    """Counts that are drawn from the largest networks of the blood atlas, so that a fit finds and names them."""

    def __init__(self, directory, n_samples, n_genes):
        self.directory = directory
        self.n_samples = n_samples
        self.n_genes = n_genes
        self.scores = np.random.default_rng(0).normal(size=(n_samples, N_NETWORKS))
        self.sample_ids = pd.Index([f"s{index}" for index in range(n_samples)], name="sample")
        directory.mkdir()

    @cached_property
    def X(self):
        rng = np.random.default_rng(1)
        atlas = load_blood_atlas()
        statistics = atlas.gene_statistics
        # A small study keeps the lineage markers, by which a fit recognizes blood.
        columns = np.argsort(-(statistics.is_lineage_marker + rng.random(len(atlas.genes))))[: self.n_genes]
        networks = np.argsort(-np.sum(atlas.loadings**2, axis=1))[:N_NETWORKS]
        logs = self.scores @ atlas.loadings[np.ix_(networks, columns)]
        logs += rng.normal(0, 0.7, logs.shape)
        logs *= np.nan_to_num(statistics.sd[columns], nan=0.5)
        logs += np.interp(np.nan_to_num(statistics.level[columns], nan=0.5), (0, 1), LOG_COUNT_RANGE)
        counts = rng.poisson(2**logs * rng.uniform(0.5, 2, (self.n_samples, 1)))
        return pd.DataFrame(counts, self.sample_ids, np.array(atlas.genes)[columns])

    @cached_property
    def metadata(self):
        rng = np.random.default_rng(2)
        level = self.scores[:, 0] + self.scores[:, 1] + rng.normal(size=self.n_samples)
        rows = np.arange(self.n_samples)
        columns = {
            "y": np.where(level > 0, "case", "control"),
            "level": level,
            "grade": np.digitize(level, [-1, 1]),
            "time": rng.exponential(np.exp(-level / 2)),
            "event": rng.random(self.n_samples) < 0.6,
            "age": level + rng.normal(60, 3, self.n_samples),
            "site": np.where(rows < self.n_samples / 2, "A", "B"),
            "pair": rows // 2,
            "occasion": rows % 2,
        }
        return pd.DataFrame(columns, self.sample_ids)

    @property
    def y(self):
        return self.metadata["y"]

    @cached_property
    def views(self):
        """The counts, and a small second view that a third of the samples lack."""
        proteins = np.log2(1 + 1e6 * self.X.iloc[:, :N_PROTEINS].div(self.X.sum(axis=1), axis=0))
        return {"expression": self.X, "protein": proteins[self.n_samples // 3 :].add_prefix("protein_")}

    @property
    def signature(self):
        first, second, third = self.X.columns[:3]
        return f"three={first},{second},-{third}"

    @property
    def gene_set_path(self):
        return next(GENE_SETS_DIRECTORY.glob("hallmark*"))

    @cached_property
    def table_path(self):
        return self.write_table("x.tsv")

    @cached_property
    def metadata_path(self):
        return self._write_csv(self.metadata, "samples.csv")

    @cached_property
    def protein_path(self):
        return self._write_csv(self.views["protein"], "protein.csv")

    @cached_property
    def single_sample_path(self):
        return self._write_csv(self.X[:1].T.rename_axis("gene"), "one.csv")

    @cached_property
    def model_directory(self):
        directory = self.directory / "model"
        arguments = ["fit", self.table_path, "--samples", self.metadata_path, "--outcome", "y", "--out", directory]
        subprocess.run([COMMAND, *arguments], env=ENVIRONMENT, check=True, capture_output=True)
        return directory

    @cached_property
    def model(self):
        return load(self.model_directory)

    @cached_property
    def unguided_model_path(self):
        path = self.directory / "unguided.npz"
        FactorClassifier(atlas=None).fit(self.X, self.y).save(path)
        return path

    def to_anndata(self):
        from anndata import AnnData

        return AnnData(self.X)

    def write_table(self, file_name):
        """Write the counts in the format that the suffix of `file_name` denotes, unless that file exists."""
        path = self.directory / file_name
        if path.exists():
            return path
        table = self.X.T.rename_axis(index="gene", columns=None)
        match path.suffix:
            case ".tsv":
                table.to_csv(path, sep="\t")
            case ".gz":
                self.X.to_csv(path, compression={"method": "gzip", "compresslevel": 1})
            case ".parquet":
                table.to_parquet(path)
            case ".xlsx":
                table.iloc[:, :20].to_excel(path)
            case ".h5ad":
                self.to_anndata().write_h5ad(path)
            case ".gct":
                table.insert(0, "Description", "na")
                path.write_text(f"#1.2\n{self.X.shape[1]}\t{self.n_samples}\n" + table.to_csv(sep="\t"))
        return path

    def _write_csv(self, frame, file_name):
        path = self.directory / file_name
        frame.to_csv(path)
        return path
