"""Compare the CPU time and peak memory of `read_dataset` with those of pandas.

    python -m benchmarks.reading [EXPRESSION.tsv.gz]

The table has genes in rows, and its directory contains samples.tsv. Each measurement runs in a new process and excludes
the imports. Memory is the peak above that after the imports (Linux only).
"""

import gzip
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.timing import read_memory_bytes
from hostfactor._io.reader import read_dataset

PROJECT_DIRECTORY = Path(__file__).parents[1]
DEFAULT_TABLE_PATH = PROJECT_DIRECTORY.parent / "shared/data/sets/tb_rnaseq_4cohorts/expression.tsv.gz"


class Measurement(NamedTuple):
    cpu_seconds: float
    peak_megabytes: float


def measure_reader(reader, table_path, metadata_path):
    """Read the table once in this process."""
    initial_peak_bytes = read_memory_bytes("VmHWM")
    start = time.process_time()
    if reader == "hostfactor":
        read_dataset(table_path, metadata_path)
    elif table_path.is_dir():  # pandas is given the layout, and parses only two columns.
        options = {"sep": "\t", "index_col": 0, "usecols": ["Name", "NumReads"]}
        pd.concat({path.parent.name: pd.read_csv(path, **options) for path in table_path.glob("*/quant.sf")}, axis=1)
    else:
        pd.read_csv(table_path, sep="," if table_path.suffix == ".csv" else "\t", index_col=0)
    cpu_seconds = time.process_time() - start
    return Measurement(cpu_seconds, (read_memory_bytes("VmHWM") - initial_peak_bytes) / 2**20)


def measure_in_subprocess(reader, table_path, metadata_path):
    command = [sys.executable, "-m", "benchmarks.reading", "--once", reader, table_path, metadata_path]
    cpu_seconds, peak_megabytes = subprocess.check_output(command, cwd=PROJECT_DIRECTORY).split()
    return Measurement(float(cpu_seconds), float(peak_megabytes))


def compare_readers(label, table_path, metadata_path, repeats=3):
    """Print the fastest measurement of each reader, and the ratio of their times."""
    fastest = {}
    for reader in ("hostfactor", "pandas"):
        fastest[reader] = min(measure_in_subprocess(reader, table_path, metadata_path) for _ in range(repeats))
    cells = "".join(f"{seconds:9.2f} s {megabytes:6.0f} MB" for seconds, megabytes in fastest.values())
    ratio = fastest["hostfactor"].cpu_seconds / fastest["pandas"].cpu_seconds
    print(f"{label:32}{cells}{ratio:8.2f}", flush=True)


def write_tenfold_table(table_path, output_path):
    """Write a table with ten copies of every sample."""
    with gzip.open(table_path, "rt") as source, gzip.open(output_path, "wt", compresslevel=1) as target:
        corner, *sample_ids = next(source).split()
        copy_ids = [f"{sample_id}_{copy}" for copy in range(9) for sample_id in sample_ids]
        print("\t".join([corner, *sample_ids, *copy_ids]), file=target)
        for line in source:
            gene, values = line.rstrip("\n").split("\t", 1)
            print("\t".join([gene] + [values] * 10), file=target)


def write_salmon_files(counts, directory, n_files):
    """Write copies of the first ten samples in salmon's layout, with its numbers of decimals."""
    lengths = np.random.default_rng(0).integers(300, 9000, len(counts))
    for sample_index, sample_id in enumerate(counts.columns[:10]):
        rates = counts[sample_id] / lengths
        columns = {
            "Length": lengths,
            "EffectiveLength": (lengths - 170.123).round(3),
            "TPM": (1e6 * rates / rates.sum()).map("{:.6f}".format),
            "NumReads": counts[sample_id].astype(float),
        }
        text = pd.DataFrame(columns, index=counts.index.rename("Name")).to_csv(sep="\t", float_format="%.3f")
        for file_index in range(sample_index, n_files, 10):
            name = counts.columns[file_index] if file_index < counts.shape[1] else f"copy{file_index}"
            (directory / name).mkdir(parents=True)
            (directory / name / "quant.sf").write_text(text)


def run_benchmark(table_path):
    metadata_path = table_path.with_name("samples.tsv")
    counts = pd.read_csv(table_path, sep="\t", index_col=0)
    print(f"{counts.shape[1]} samples x {counts.shape[0]} genes: {counts.size * 4 / 2**20:.0f} MB as float32")
    print(f"{'':32}{'hostfactor':>21}{'pandas':>21}{'ratio':>8}")
    compare_readers("as given", table_path, metadata_path)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_tenfold_table(table_path, directory / "tenfold.tsv.gz")
        compare_readers("ten times the samples", directory / "tenfold.tsv.gz", metadata_path, repeats=1)

        counts.T.to_csv(directory / "wide.tsv", sep="\t")
        compare_readers("genes in columns, plain", directory / "wide.tsv", metadata_path, repeats=1)

        log_counts = np.log2(counts.iloc[:, :100] + 1).round(4)
        is_missing = np.random.default_rng(0).random(log_counts.shape) < 0.01
        log_counts.mask(is_missing).to_csv(directory / "logs.csv", na_rep="NA")
        compare_readers("100 samples, logs, 1% NA, plain", directory / "logs.csv", metadata_path)

        write_salmon_files(counts, directory / "salmon", 500)
        compare_readers("500 salmon files", directory / "salmon", metadata_path, repeats=1)


def main():
    if sys.argv[1:2] == ["--once"]:
        reader, table_name, metadata_name = sys.argv[2:]
        measurement = measure_reader(reader, Path(table_name), Path(metadata_name))
        print(measurement.cpu_seconds, measurement.peak_megabytes)
    else:
        run_benchmark(Path(sys.argv[1]).absolute() if len(sys.argv) > 1 else DEFAULT_TABLE_PATH)


if __name__ == "__main__":
    main()
