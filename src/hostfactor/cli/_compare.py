"""The command `compare`, and its result files."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from hostfactor._errors import InputError
from hostfactor._io.results import stage_output_directory, write_table
from hostfactor._model.serialization import MODEL_FILE_NAME
from hostfactor.cli._console import log_messages
from hostfactor.interpretation._comparison import compare_studies, load_studies
from hostfactor.plotting._comparison_charts import CHART_TITLE
from hostfactor.report._comparison import ComparisonPage, describe_counts, list_leading_networks

NETWORKS_FILE = "comparison.tsv"
PAIRS_FILE = "pairs.tsv"
FIGURE_FILE = "comparison.svg"
PAGE_FILE = "report.html"


def run_compare(model_paths: Sequence[Path], directory: Path) -> None:
    """Compare the networks of saved models, write the tables, the figure and the page, and print a summary."""
    if any(directory.glob(MODEL_FILE_NAME.replace(".", "*."))):
        raise InputError(f"{directory} contains a fit, which the comparison would replace. Choose another --out.")
    comparison = compare_studies(load_studies(model_paths))
    page = ComparisonPage(comparison)
    with stage_output_directory(directory) as staging:
        write_table(staging / NETWORKS_FILE, comparison.networks.reset_index())
        write_table(staging / PAIRS_FILE, comparison.pairs)
        page.save(staging / PAGE_FILE)
        if CHART_TITLE in page.charts:
            _write_figure(page, staging / FIGURE_FILE)

    print(describe_counts(comparison))
    for name, text in list_leading_networks(comparison).items():
        print(f"  {name}: {text}")
    print(f"Results are in {directory}. Open {directory / PAGE_FILE}")


def _write_figure(page: ComparisonPage, path: Path) -> None:
    if find_spec("vl_convert") is None:
        log_messages([f"{path.name} needs the extra 'plots'. The page has the same figure, and can save it."])
    else:
        page.figure(CHART_TITLE).savefig(path)
