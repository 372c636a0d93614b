"""Recovery of planted factors, genes and clades: `python -m benchmarks.buffet_planted [CASE]... [NAME=VALUE]...`."""

import sys
import warnings
from ast import literal_eval

from tests.support.gibbs_recovery import (
    IBP_DESIGNS,
    measure_family_recovery,
    measure_ibp_recovery,
    measure_imputation_errors,
)

N_SEEDS = 3
N_FAMILY_SEEDS = 6


def parse_arguments(arguments):
    """Return the positional arguments, and a dict of the NAME=VALUE ones. A lowercase value is a string."""
    positional = []
    options = {}
    for argument in arguments:
        name, separator, value = argument.partition("=")
        if separator:
            options[name] = value if value.islower() else literal_eval(value)
        else:
            positional.append(argument)
    return positional, options


def format_metrics(metrics, n_digits=3):
    return " ".join(f"{name} {value:.{n_digits}g};" for name, value in metrics.items())


def main():
    warnings.simplefilter("ignore")
    names, settings = parse_arguments(sys.argv[1:])
    for name in names or [*IBP_DESIGNS, "half", "families"]:
        for seed in range(N_FAMILY_SEEDS if name == "families" else N_SEEDS):
            if name == "half":
                error, baseline_error = measure_imputation_errors(seed, **settings)
                reduction = 1 - error / baseline_error
                print(f"half from half: {error:.3f} against {baseline_error:.3f}, {reduction:.0%} less", flush=True)
            elif name == "families":
                for tree in (False, True):
                    metrics = measure_family_recovery(seed, tree=tree, **settings)
                    print(f"families, tree={tree}:", format_metrics(metrics, 4), flush=True)
            else:
                print(name, format_metrics(measure_ibp_recovery(name, seed, **settings)), flush=True)


if __name__ == "__main__":
    main()
