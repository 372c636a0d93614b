from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from hostfactor.bundled import INFLUENZA_DIRECTORY
from hostfactor.cli.app import app
from hostfactor.report import make_report


@pytest.fixture(scope="session")
def run_cli():
    """Return a function that runs the command line with arguments of any type, and asserts its exit code."""

    def invoke_app(*arguments, exit_code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke_app


@pytest.fixture(scope="session")
def report(cohort, classifier):
    return make_report(classifier, cohort.X, cohort.y)


@pytest.fixture(scope="session")
def markup_study(cohort, run_cli, tmp_path_factory):
    """Cross-validate a study whose genes, samples, classes, outcomes and gene set are named like HTML or formulas."""
    directory = tmp_path_factory.mktemp("markup")
    expression_path = directory / "x.tsv"
    metadata_path = directory / "s.tsv"
    gene_sets_path = directory / "sets.gmt"
    output_directory = directory / "out"

    markup_gene = "</script><img src=x onerror=alert(1)>"
    members = np.argsort(-cohort.loadings[2])[:12]
    gene_names = {f"G{members[0]}": markup_gene, f"G{members[1]}": "=1+1"}
    X = cohort.X.rename(columns=gene_names, index={"s0": "=A1", "s1": "<i>s"})
    labels = cohort.y.map({"sick": "<b>sick</b>", "well": "{{ 7*7 }}"})
    metadata = pd.DataFrame({"<u>state": labels, "=dose": cohort.level})
    X.T.rename_axis("gene").to_csv(expression_path, sep="\t")
    metadata.set_axis(X.index).rename_axis("sample").to_csv(metadata_path, sep="\t")
    gene_sets_path.write_text("\t".join(["@T1", "<em>term</em>", *X.columns[members]]))

    arguments = [expression_path, "--samples", metadata_path, "--outcome", "<u>state", "--outcome", "=dose"]
    run_cli("cv", *arguments, "--folds", 2, "--jobs", 1, "--gene-sets", gene_sets_path, "--out", output_directory)
    return SimpleNamespace(
        expression_path=expression_path,
        metadata_path=metadata_path,
        arguments=arguments,
        output_directory=output_directory,
        markup_gene=markup_gene,
    )


@pytest.fixture(scope="session")
def demo_study(run_cli, tmp_path_factory):
    """Run the demo's cross-validation with two folds, which gives a report of the same size."""
    directory = tmp_path_factory.mktemp("demo")
    arguments = [INFLUENZA_DIRECTORY / "expression.tsv.gz", "--samples", INFLUENZA_DIRECTORY / "samples.tsv"]
    result = run_cli("cv", *arguments, "--outcome", "label", "--folds", 2, "--jobs", 1, "--out", directory)
    return SimpleNamespace(directory=directory, result=result)
