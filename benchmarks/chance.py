"""Measure the bias of the cross-validated AUC and the coverage of its interval, in small simulated studies.

python -m benchmarks.chance [--runs 240] [--seed 0]
"""

import argparse
import itertools
import warnings

import numpy as np
import pandas as pd

from tests.support.null_designs import DESIGNS, evaluate_design

NULL_SAMPLE_SIZES = (6, 12, 20, 40, 60, 100)
SIGNAL_SAMPLE_SIZES = (20, 40, 60, 100)


def summarize_runs(runs):
    """Average the runs. A calibrated interval has a half width near the 95th percentile of the error."""
    means = runs.drop(columns=["design", "samples", "error"], errors="ignore").astype(float).mean()
    return pd.concat([means, pd.Series({"95% of errors": runs["error"].quantile(0.95), "runs": len(runs)})])


def run_scenario(title, sample_sizes, n_runs, rng, *, has_signal):
    """Cycle through the designs and sample sizes, and print the results by each."""
    cases = itertools.cycle(itertools.product(DESIGNS, sample_sizes))
    rows = []
    for design, n_samples in itertools.islice(cases, n_runs):
        # The effect size is drawn in both scenarios, so that each run advances the generator alike.
        effect_size = rng.uniform(0.8, 2.5)
        rows.append(evaluate_design(design, n_samples, effect_size if has_signal else 0.0, rng))
    runs = pd.DataFrame(rows)
    summaries = [runs.groupby(key).apply(summarize_runs) for key in ("design", "samples")]
    summaries.append(summarize_runs(runs).to_frame("all").T)
    print(f"\n{title}\n{pd.concat(summaries).round(3).to_string()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=240, help="runs without a signal; half as many have one")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    with warnings.catch_warnings(action="ignore"):
        run_scenario("No signal", NULL_SAMPLE_SIZES, arguments.runs, rng, has_signal=False)
        run_scenario("Signal", SIGNAL_SAMPLE_SIZES, arguments.runs // 2, rng, has_signal=True)


if __name__ == "__main__":
    main()
