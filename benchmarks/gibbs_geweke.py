"""Run the horseshoe sampler's Geweke tests with many chains: `python -m benchmarks.gibbs_geweke`."""

from tests.support.geweke import print_long_runs
from tests.support.geweke_horseshoe import CASES

if __name__ == "__main__":
    print_long_runs(CASES)
