"""A runner for the examples of the manual, and the small study whose files those examples name."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from typer.testing import CliRunner

from hostfactor.bundled import influenza
from hostfactor.cli.app import app

# The most variable genes keep the interferon response, and a fit of 100 takes a fraction of a second.
N_VARIABLE_GENES = 100
# The examples name these genes.
NAMED_GENES = ["GBP1", "HADHB", "IFI27", "IFI44L", "ISG15", "TRAF5", "RSAD2", "UBE2Q1"]
# The cell scores need markers.
NEUTROPHIL_MARKERS = ["CSF3R", "CXCR2", "FCGR3B"]
VISIT_HOURS = [60, 77, 101]
# The runner gives a cluster a free port in place of this one.
DOCUMENTED_PORT = "8786"


def extract_code_blocks(page):
    """Return the language and the code of each fenced block of a page, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def load_small_influenza():
    """Load three visits of each volunteer of the bundled study, and a few of its genes."""
    X, metadata = influenza()
    genes = X.var().nlargest(N_VARIABLE_GENES).index.union(NAMED_GENES + NEUTROPHIL_MARKERS)
    is_selected = metadata["hours"].isin(VISIT_HOURS)
    return X.loc[is_selected, genes], metadata[is_selected]


def simulate_sample_sheet(metadata, rng):
    """Return the columns that the examples name. The outcomes follow the real labels, and the rest are random."""
    n_samples = len(metadata)
    is_case = metadata["label"] == "symptomatic"
    severity = is_case + rng.normal(0, 0.5, n_samples)
    return pd.DataFrame(
        {
            "status": is_case.map({True: "case", False: "control"}),
            "subject": metadata["subject"],
            "day": metadata["hours"] // 24,
            "batch": rng.choice(["A", "B"], n_samples),
            "site": rng.choice(["London", "Leeds"], n_samples),
            "age": rng.integers(35, 80, n_samples),
            "stage": pd.qcut(severity, 3, labels=["I", "II", "III"]).astype(str),
            "months": (60 * np.exp(-severity) * rng.exponential(size=n_samples)).round(1),
            "event": rng.binomial(1, 0.7, n_samples),
        }
    )


def write_example_study(directory, X, metadata):
    """Write every input file that the examples of the guides name."""
    rng = np.random.default_rng(0)
    sample_sheet = simulate_sample_sheet(metadata, rng)
    is_first_cohort = metadata["subject"] <= "flu009"
    shifted_X = X + rng.normal(0, 2, X.shape[1])
    tables = {
        "expression": X,
        "new_patients": X.iloc[:8],
        "other_cohort": shifted_X,
        "one_patient": shifted_X.iloc[:1],
        "cohort1": X[is_first_cohort],
        "cohort2": X[~is_first_cohort],
        "protein": X.iloc[:, :20].add_prefix("protein_") + rng.normal(0, 0.5, (len(X), 20)),
        "probes": X.rename(columns=lambda gene: f"{X.columns.get_loc(gene)}_at"),
    }
    for name, table in tables.items():
        table.T.to_csv(directory / f"{name}.tsv", sep="\t", index_label="gene")

    sample_sheet.to_csv(directory / "samples.csv")
    sample_sheet[["batch"]].iloc[:8].to_csv(directory / "new_samples.csv")
    diagnosis = sample_sheet["status"].map({"case": "sepsis", "control": "healthy"})
    sample_sheet[["status"]].assign(diagnosis=diagnosis).to_csv(directory / "other_samples.csv")
    platform = pd.Series(X.columns, tables["probes"].columns, name="symbol")
    platform.to_csv(directory / "platform.tsv", sep="\t", index_label="probe")
    interferon_genes = X.corrwith(X["RSAD2"]).nlargest(10).index
    (directory / "pathways.gmt").write_text("\t".join(["antiviral", "", *interferon_genes]) + "\n")

    counts = pd.DataFrame(rng.poisson(2**X), X.index, X.columns)
    anndata.AnnData(X, sample_sheet, layers={"counts": counts}).write_h5ad(directory / "study.h5ad")
    (directory / "quants").mkdir()
    for sample_id, sample_counts in counts.iterrows():
        sample_counts.to_csv(directory / "quants" / f"{sample_id}.txt", sep="\t", header=False)


def list_shortening_options(arguments):
    """Return the options that make a command on the example study cheap, without changing what it demonstrates."""
    options = []
    if arguments[0] in ("fit", "cv"):
        # The report's cost grows with the numbers of networks and of gene sets.
        options += ["--max-factors", "3", "--gene-sets", "pathways.gmt"]
    if arguments[0] == "cv" and "cohort2.tsv" not in arguments:
        options += ["--folds", "2"]
    if "gibbs" in arguments or "ibp" in arguments:
        options += ["--n-chains", "1", "--n-burnin", "20", "--n-draws", "20"]
    return options


def find_free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return server.getsockname()[1]


class ExampleRunner(ExitStack):
    """Runs the blocks of a page in order, with `hostfactor` in this process. It ends its background jobs on exit."""

    def __init__(self):
        super().__init__()
        self.variables = {}
        self.outputs = []
        self._port = str(find_free_port())

    def run_page(self, page, *, shorten=False):
        for language, code in extract_code_blocks(page):
            if language == "python":
                exec(compile(code, page.name, "exec"), self.variables)
            elif language == "sh":
                for line in code.replace("\\\n", "").splitlines():
                    self._run_command(shlex.split(line.replace(DOCUMENTED_PORT, self._port)), shorten)

    def _run_command(self, words, shorten):
        match words:
            case ["cp", "-r", source, destination]:
                shutil.copytree(source, destination)
            case ["cd", directory]:
                self.enter_context(chdir(directory))
            case ["hostfactor", "cluster", *options, "&"]:
                self._start_cluster(options)
            case ["hostfactor", *arguments]:
                if arguments[0] == "cv":
                    arguments += ["--jobs", "1"]  # Worker processes would take longer to start than the folds to run.
                if shorten:
                    arguments += list_shortening_options(arguments)
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"
                self.outputs.append(result.output)
            case _:
                raise ValueError(f"The runner does not support the command {shlex.join(words)!r}.")

    def _start_cluster(self, options):
        """Start `hostfactor cluster`, and wait for the line that it prints when its scheduler is ready."""
        command = [Path(sys.executable).with_name("hostfactor"), "cluster", *options]
        process = self.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        )
        self.callback(process.terminate)
        assert self._port in process.stdout.readline()
