"""The report of 100,000 samples: its size, its build time, and its response times in Chromium.

Run as `python -m benchmarks.large_report`.
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright

from hostfactor import FactorClassifier, cross_validate
from hostfactor._simulation import make_factor_data
from hostfactor.report import make_report

N_SAMPLES = 100_000


def run_timed(name, function, clock=time.process_time):
    """Call `function`, print its duration by `clock`, and return its result."""
    start = clock()
    result = function()
    print(f"{name}: {clock() - start:.2f} s")
    return result


def build_report(path):
    values, scores, _ = make_factor_data(N_SAMPLES, 300, 12, density=0.1)
    X = pd.DataFrame(values + 8).add_prefix("G").rename(index="patient_{:06d}".format)
    severity = scores[:, 0] + scores[:, 1] + np.random.default_rng(0).normal(0, 0.7, N_SAMPLES)
    y = np.array(["healthy", "mild", "severe"])[np.digitize(severity, [-0.5, 1])]
    groups = np.arange(N_SAMPLES)
    model = run_timed("fit", lambda: FactorClassifier().fit(X, y, groups))
    validation = cross_validate(FactorClassifier(), X, y, groups, n_folds=2, jobs=1)
    run_timed("report", lambda: make_report(model, X, y, validation=validation).save(path))
    print(f"size: {path.stat().st_size / 1e6:.1f} MB")


def time_interactions(path):
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        table = page.locator("#sample-table")
        interactions = {
            "load": lambda: page.goto(path.as_uri()),
            "render every visible chart": lambda: page.wait_for_selector("body[aria-busy=false]"),
            "sort by probability": table.get_by_role("button", name="probability").click,
            "sort by id": table.get_by_role("button", name="sample", exact=True).click,
            "filter": lambda: table.get_by_role("searchbox").fill("severe 0999"),
        }
        for name, interaction in interactions.items():
            run_timed(name, interaction, time.perf_counter)


def main():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "report.html"
        build_report(path)
        time_interactions(path)


if __name__ == "__main__":
    main()
