"""The samplers on planted views and ranks: `python -m benchmarks.gibbs_views views|ranks [NAME=VALUE]...`."""

import sys

from benchmarks.buffet_planted import format_metrics, parse_arguments
from tests.support.gibbs_recovery import measure_rank_recovery, measure_view_recovery

TASKS = {"views": measure_view_recovery, "ranks": measure_rank_recovery}


def main():
    (task,), options = parse_arguments(sys.argv[1:])
    n_seeds = options.pop("seeds", 4)
    for seed in range(n_seeds):
        print(format_metrics(TASKS[task](seed, **options)), flush=True)


if __name__ == "__main__":
    main()
