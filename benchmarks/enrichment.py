"""Enrichment and the report on the demo's data: speed against GSEApy, agreement with SciPy, and false discoveries.

Run as `python -m benchmarks.enrichment [--skip-gseapy]`. Times are CPU seconds.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.timing import time_call
from hostfactor._associations.multiple_testing import MAX_Q_VALUE
from hostfactor._model.serialization import load_model
from hostfactor.bundled import INFLUENZA_DIRECTORY
from hostfactor.interpretation import find_networks
from hostfactor.interpretation._enrichment import GeneSetTable, compute_enrichment, index_gene_sets
from hostfactor.interpretation._gene_sets import Annotation, load_bundled_sets

N_FACTORS = 50
N_RANDOM_LISTS = 2000
N_REPEATS = 3

# Runs `hostfactor fit`, and prints the CPU seconds of the report and of the whole process.
TIMED_FIT_SCRIPT = """
import sys
import time

from hostfactor.cli import _fit
from hostfactor.cli.app import app

durations = []

def add_timer(function):
    def call_timed(*arguments):
        start = time.process_time()
        result = function(*arguments)
        durations.append(time.process_time() - start)
        return result
    return call_timed

_fit.build_report = add_timer(_fit.build_report)
app(sys.argv[1:], standalone_mode=False)
print(durations[0], time.process_time())
"""


def print_report_time(output_directory):
    inputs = [INFLUENZA_DIRECTORY / "expression.tsv.gz", "--samples", INFLUENZA_DIRECTORY / "samples.tsv"]
    command = [sys.executable, "-c", TIMED_FIT_SCRIPT, "fit", *inputs, "--out", output_directory, "--outcome", "label"]
    outputs = [subprocess.run(command, check=True, capture_output=True, text=True).stdout for _ in range(N_REPEATS)]
    report_seconds, total_seconds = np.median([list(map(float, output.split()[-2:])) for output in outputs], axis=0)
    megabytes = (output_directory / "report.html").stat().st_size / 1e6
    print(
        f"Networks, enrichment and report: {report_seconds:.2f} s. "
        f"The rest of fit: {total_seconds - report_seconds:.2f} s. {megabytes:.2f} MB."
    )


def get_core_gene_lists(model):
    """Return the indices of the core genes of the first N_FACTORS networks, by factor and direction."""
    genes = find_networks(model).genes
    core_genes = genes[genes["core"] & genes["factor"].isin(model.factors.names[:N_FACTORS])]
    index_by_gene = {gene: index for index, gene in enumerate(model.modeled_genes)}
    groups = core_genes.groupby(["factor", "direction"])
    return {key: group["gene"].map(index_by_gene).to_numpy() for key, group in groups}


def time_hostfactor(gene_lists, collection, background):
    def run_enrichment():
        compute_enrichment(gene_lists, index_gene_sets(GeneSetTable.from_collections([collection]), background))

    return statistics.median(time_call(run_enrichment)[1] for _ in range(N_REPEATS))


def time_gseapy(gene_lists, collection, background):
    """Return GSEApy's CPU seconds and its version."""
    import gseapy

    members_by_term = dict(zip(collection.terms, collection.members, strict=True))
    start = time.process_time()
    for genes in gene_lists.values():
        gseapy.enrich([background[gene] for gene in genes], members_by_term, background=background, no_plot=True)
    return time.process_time() - start, gseapy.__version__


def print_scipy_agreement(gene_lists, index):
    terms = compute_enrichment(gene_lists, index)
    expected = stats.hypergeom.sf(terms["overlap"] - 1, len(index.background), terms["set_size"], terms["list_size"])
    max_difference = np.max(np.abs(terms["p"] / expected - 1))
    print(f"Largest relative difference from SciPy, in {len(terms):,} p-values: {max_difference:.0e}")


def print_false_discovery_rate(index):
    """Estimate the rate as the fraction of random lists with any term, since every null hypothesis is true."""
    rng = np.random.default_rng(0)
    gene_lists = {
        (str(number), "up"): rng.choice(len(index.background), rng.integers(5, 301), replace=False)
        for number in range(N_RANDOM_LISTS)
    }
    rate = compute_enrichment(gene_lists, index)["factor"].nunique() / len(gene_lists)
    print(f"Random lists with any term at q <= {MAX_Q_VALUE}: {rate:.1%} of {len(gene_lists):,}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-gseapy", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print_report_time(Path(directory))
        model = load_model(directory)

    gene_lists = get_core_gene_lists(model)
    background = model.modeled_genes
    index = index_gene_sets(Annotation().gene_set_table, background)
    print_scipy_agreement(gene_lists, index)
    print_false_discovery_rate(index)

    go_processes = load_bundled_sets()[1]
    seconds = time_hostfactor(gene_lists, go_processes, background)
    print(f"{len(gene_lists)} lists from {N_FACTORS} factors against {len(go_processes.terms):,} sets: {seconds:.2f} s")
    if not arguments.skip_gseapy:
        gseapy_seconds, version = time_gseapy(gene_lists, go_processes, background)
        print(f"GSEApy {version}: {gseapy_seconds:.1f} s, or {gseapy_seconds / seconds:.0f} times as long")


if __name__ == "__main__":
    main()
