"""The tutorial notebook, and progress in a notebook. Neither test starts a kernel."""

import ast
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hostfactor import FactorClassifier, cross_validate
from hostfactor.plotting import Figure

NOTEBOOK_PATH = Path(__file__).parents[2] / "docs" / "notebook.ipynb"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_tutorial_notebook_runs_and_displays_its_results(tmp_path, monkeypatch):
    pytest.importorskip("vl_convert")
    pytest.importorskip("anndata")
    monkeypatch.chdir(tmp_path)
    variables = {}
    results = []
    for cell in json.loads(NOTEBOOK_PATH.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            statements = ast.parse("".join(cell["source"])).body
            expression = statements.pop().value if isinstance(statements[-1], ast.Expr) else ast.Constant(None)
            exec(compile(ast.Module(statements), NOTEBOOK_PATH.name, "exec"), variables)
            results.append(eval(ast.unparse(expression), variables))
    figures = [result for result in results if isinstance(result, Figure)]
    assert len(figures) >= 6
    assert all(figure._repr_svg_().startswith("<svg") for figure in figures)
    assert max(len(repr(result)) for result in results) < 3000
    assert "interferon" in variables["networks"].summary.loc[variables["factor"], "name"]
    assert variables["validation"].metrics["label"]["auc"] > 0.8
    assert Path("scores.pdf").read_bytes().startswith(b"%PDF")


def test_progress_is_shown_in_a_kernel_and_then_erased(cohort, monkeypatch, capsys):
    updates = []
    handle = SimpleNamespace(update=lambda bundle, raw: updates.append(bundle))
    shell = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: handle))
    FactorClassifier().fit(cohort.X, cohort.y)
    assert updates == []

    shell.kernel = object()
    FactorClassifier().fit(cohort.X, cohort.y)
    assert any(bundle["text/plain"].startswith("Fitting factors") for bundle in updates)
    cross_validate(FactorClassifier(), cohort.X, cohort.y, n_folds=2, jobs=1)
    assert any('max="2"></progress> Cross-validating' in bundle.get("text/html", "") for bundle in updates)
    assert updates[-1] == {"text/plain": ""}
    assert capsys.readouterr().out == ""
