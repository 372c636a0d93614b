"""The examples in the manual run and give the results that it describes, and its links resolve."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import hostfactor.bundled
from tests.support.manual import ExampleRunner, extract_code_blocks, load_small_influenza, write_example_study

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
RUNNABLE_LANGUAGES = {"python", "sh"}
# Each tutorial has a test of its own, on its real data.
GUIDES = [
    page
    for page in PAGES
    if not page.name.startswith("tutorial")
    and any(language in RUNNABLE_LANGUAGES for language, _ in extract_code_blocks(page))
]
# What each variable that an example defines must satisfy.
VARIABLE_CHECKS = {
    "adata": lambda adata: "X_hostfactor" in adata.obsm,
    "associations": lambda table: table["q"].min() < 0.05,
    "cell_scores": lambda table: table["neutrophil"].std() == pytest.approx(1, abs=0.05),
    "external": lambda external: external.metrics["label"]["auc"] > 0.7,
    "model": lambda model: model.n_factors_ > 1,
    "networks": lambda networks: networks.summary["name"].str.contains("interferon").any(),
    "search": lambda search: search.best_score_ > 0.7,  # The majority class has an accuracy of 0.53.
    "survival": lambda survival: (survival[:, 0] > survival[:, 1]).all(),
    "validation": lambda validation: validation.metrics["label"]["auc"] > 0.7,
}

pytestmark = pytest.mark.filterwarnings("ignore")


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_table(path, **options):
    return pd.read_csv(path, sep="\t", **options)


def read_label_metrics(output_directory):
    return json.loads(Path(output_directory, "metrics.json").read_text())["label"]


@pytest.fixture(scope="module")
def small_influenza():
    return load_small_influenza()


@pytest.fixture(scope="module")
def study_directory(small_influenza, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_example_study(directory, *small_influenza)
    return directory


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExampleRunner() as example_runner:
        yield example_runner


@pytest.fixture
def real_cohorts(shared_data, tmp_path):
    """Link the real cohorts into the working directory."""
    for path in (shared_data / "sets").iterdir():
        (tmp_path / path.name).symlink_to(path)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[] if page.name == "README.md" else [pytest.mark.slow]) for page in GUIDES],
    ids=get_page_id,
)
def test_examples_of_a_guide_run(page, runner, small_influenza, study_directory, tmp_path, monkeypatch):
    shutil.copytree(study_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(hostfactor.bundled, "influenza", lambda: small_influenza)
    runner.run_page(page, shorten=True)

    results = {
        name: check(runner.variables[name]) for name, check in VARIABLE_CHECKS.items() if name in runner.variables
    }
    commands = "".join(code for language, code in extract_code_blocks(page) if language == "sh")
    results |= {path: Path(path).exists() for path in re.findall(r"--out (\S+)", commands)}
    assert results
    assert all(results.values()), results


@pytest.mark.slow
def test_main_tutorial_describes_its_results(runner, tmp_path):
    (tmp_path / "src").symlink_to(ROOT / "src")
    runner.run_page(DOCS / "tutorial.md")

    metrics = read_label_metrics("full")
    assert metrics["auc"] > 0.9
    assert 0.55 < metrics["auc_interval"][0] < 0.75
    assert metrics["p_value"] <= 0.05
    assert "blood atlas" in runner.outputs[0]

    networks = read_table("full/networks.tsv", index_col="name")
    leading_network = networks.loc[networks["share:label:symptomatic"].idxmax()]
    assert leading_network.name == "type I interferon response"
    assert leading_network["replicability"] > 0.7
    assert "RSAD2" in leading_network["top_genes"]
    assert networks["follows"].str.contains("sex").any()

    significant = runner.variables["significant"].set_index("name")
    type_one = significant.loc[leading_network.name]
    gamma = significant.filter(like="interferon gamma response", axis=0).iloc[0]
    assert min(type_one["effect"], gamma["effect"]) > 1
    assert type_one["effect"] > type_one["effect_cell_adjusted"] > gamma["effect_cell_adjusted"]
    cell_effects = read_table("full/cell_associations.tsv", index_col="cell_type")["effect"]
    assert cell_effects[["t_cell", "b_cell"]].max() < -0.5

    panel = read_table("panel/panel.tsv")
    assert len(panel) == 10
    assert panel["reference"].count() == 2
    assert (panel["label:symptomatic"] > 0).sum() > 4
    assert read_label_metrics("validation")["auc"] == pytest.approx(0.9, abs=0.08)
    comparison = read_table("validation/comparisons.tsv").iloc[0]
    assert comparison["difference_lower"] < 0 < comparison["difference_upper"]
    assert "not aligned" in runner.outputs[-1]


@pytest.mark.slow
@pytest.mark.usefixtures("real_cohorts")
def test_platform_tutorial_describes_its_results(runner):
    runner.run_page(DOCS / "tutorial-platforms.md")
    metrics = read_label_metrics("external")
    assert metrics["n_samples"] == 31
    assert metrics["auc_interval"][0] > 0.5
    assert metrics["classes"]["TB"]["tpr"] >= 0.7


@pytest.mark.slow
@pytest.mark.usefixtures("real_cohorts")
def test_views_tutorial_describes_its_results(runner):
    runner.run_page(DOCS / "tutorial-views.md")
    loadings = read_table("ighv/loadings.tsv", index_col=0).drop(columns="view")
    ibrutinib_factor = loadings.filter(like="Ibrutinib", axis=0).abs().mean().idxmax()
    assert read_table("ighv/associations.tsv", index_col="factor").loc[ibrutinib_factor, "q"] <= 0.05
    trametinib_loadings = loadings.filter(like="Trametinib", axis=0).mean()
    mek_factor = trametinib_loadings.abs().idxmax()
    # The values are viabilities, so a stronger response is a lower value.
    trisomy_loading = loadings.loc["mutations:trisomy12", mek_factor]
    assert abs(trisomy_loading) > 0.1
    assert trisomy_loading * trametinib_loadings[mek_factor] < 0
    view_metrics = read_label_metrics("ighv")["views"]
    assert view_metrics["drugs"]["gain_interval"][0] > 0 > view_metrics["mutations"]["gain_interval"][0]
    assert read_table("mutations.tsv")["trisomy12"].between(0, 1).all()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=get_page_id)
def test_no_example_is_in_a_block_that_is_not_run(page):
    assert {language for language, _ in extract_code_blocks(page)} <= {*RUNNABLE_LANGUAGES, "text"}
    assert not re.findall(r"^    hostfactor .*", page.read_text(encoding="utf-8"), re.MULTILINE)


def test_site_navigation_lists_every_page():
    listed_pages = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text(encoding="utf-8"))
    assert sorted(listed_pages) == sorted(page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md"))


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"^    (.*pytest.*)", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8").replace("install -q", "install")


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve_in_the_repository(page):
    """The site's build checks the links as HTML. This checks them as Markdown, and covers the README too."""
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
