"""Run the survival and ordinal Geweke tests with many chains: `python -m benchmarks.outcome_geweke`."""

from tests.support.geweke import get_max_z_score, print_long_runs
from tests.support.geweke_outcomes import CASES, LIKELIHOODS, compute_regression_drift

if __name__ == "__main__":
    print_long_runs(CASES)
    for name in LIKELIHOODS:
        z_scores = compute_regression_drift(name, 3000, 5)
        print(f"{name}, regression: largest |z| {get_max_z_score(z_scores):.2f}", flush=True)
