"""The experiments of Gan et al., with their model and gene selection, on the two cohorts that are closest to theirs.

python -m benchmarks.papers SETS_DIRECTORY FIGURE.png
"""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.datasets import get_metadata, read_cohort
from hostfactor import FactorClassifier, cross_validate
from hostfactor.interpretation import find_networks

# The paper keeps this many genes of the highest intensity, in its respiratory and its tuberculosis cohort.
GENE_COUNTS = {"ari_gse161731": 5569, "tb_gse39941_malawi": 4732}
FACTOR_COUNTS = (2, 5, 10, 20, 40)
SWEEP_COUNTS = (1, 2, 5, 10)
BATCH_SIZES = (126, 63, 36)
N_LISTED_FACTORS = 7
HEADS = ("logistic", "svm", "probit")


class Study(NamedTuple):
    """A cohort, with the settings that make the estimator the paper's model."""

    name: str
    X: pd.DataFrame
    y: np.ndarray
    groups: np.ndarray | None
    settings: dict

    def cross_validate(self, **settings):
        estimator = FactorClassifier(**self.settings | settings)
        return cross_validate(estimator, self.X, self.y, self.groups, jobs=1).metrics["y"]

    def fit(self, **settings):
        return FactorClassifier(**self.settings | settings).fit(self.X, self.y, self.groups)


def load_study(sets_directory, name):
    dataset = read_cohort(sets_directory / name)
    metadata = get_metadata(dataset)
    return Study(
        name=name,
        X=pd.DataFrame(dataset.views[0].values, columns=dataset.views[0].genes),
        y=metadata["label"].to_numpy(),
        groups=metadata["subject"].to_numpy() if "subject" in metadata else None,
        settings={"direct_genes": False, "atlas": None, "select_by": "intensity", "max_genes": GENE_COUNTS[name]},
    )


def print_method_comparison(study):
    methods = {head: {"head": head} for head in HEADS}
    online = {"inference": "online", "n_epochs": 4, "step_delay": 1, "step_decay": 0.5}
    methods |= {f"online, {size}": online | {"batch_size": size} for size in BATCH_SIZES if size < 0.9 * len(study.y)}
    methods["defaults, without the atlas"] = {
        name: getattr(FactorClassifier(), name) for name in study.settings if name != "atlas"
    }
    for name, settings in methods.items():
        metrics = study.cross_validate(**settings)
        aucs = {label: round(100 * class_metrics["auc"], 1) for label, class_metrics in metrics["classes"].items()}
        fit_keys = ("n_factors", "training_residual_norm", "test_residual_norm", "fit_seconds")
        fit_means = {key: round(metrics[key]["mean"], 2) for key in fit_keys}
        print(study.name, name, aucs, f"accuracy {metrics['accuracy']:.3f}", fit_means, flush=True)


def plot_auc_by_factor_count(study, axes):
    for head in HEADS:
        aucs = [study.cross_validate(joint=False, head=head, n_factors=count)["auc"] for count in FACTOR_COUNTS]
        axes.semilogx(FACTOR_COUNTS, aucs, "o-", label=head)
        print("two-step", head, np.round(aucs, 3), flush=True)
    axes.set(title=f"{study.name}: two-step fit", xlabel="factors", ylabel="mean AUC")
    axes.set_xticks(FACTOR_COUNTS, FACTOR_COUNTS)
    axes.minorticks_off()
    axes.legend()


def plot_error_by_sweep(study, axes):
    runs = [study.cross_validate(max_iter=count) for count in SWEEP_COUNTS]
    for split in ("training", "test"):
        axes.plot(SWEEP_COUNTS, [metrics[f"{split}_residual_norm"]["mean"] for metrics in runs], "o-", label=split)
    axes.set(title="Reconstruction error", xlabel="maximum sweeps", ylabel="residual norm")
    axes.legend()


def plot_weights(study, axes):
    """Plot the outcome weights of the factors that have the largest, and print their enrichment."""
    model = study.fit()
    weights = model.model_.linear_predictor.factor_weights
    top_factors = np.argsort(-np.abs(weights).max(axis=0))[:N_LISTED_FACTORS]
    limit = np.abs(weights).max()
    image = axes.imshow(weights[:, top_factors], cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    axes.figure.colorbar(image)
    axes.set(title="Outcome weights", xlabel="factor")
    axes.set_xticks(range(len(top_factors)), top_factors + 1)
    axes.set_yticks(range(len(weights)), [name.partition(":")[2] for name in model.model_.task_names])
    summary = find_networks(model).summary.iloc[top_factors]
    print(summary[["name", "q"]].assign(genes=model.support_[top_factors].sum(axis=1)).to_string())


def plot_trace(study, axes):
    model = study.fit(inference="gibbs", n_chains=2, n_burnin=200, n_draws=200)
    traces = model.model_.traces
    index = next(index for index, name in enumerate(traces.names) if name.startswith("weight"))
    axes.plot(traces.values[:, :, index].T, linewidth=0.4)
    axes.set(title=f"{traces.names[index]}\nR-hat {traces.r_hat[index]:.2f}", xlabel="draw")
    print(model.diagnostics_.to_string())


def main(sets_directory, figure_path):
    figure = Figure(figsize=(15, 7), layout="constrained")
    for name, axes in zip(GENE_COUNTS, figure.subplots(len(GENE_COUNTS), 4), strict=True):
        study = load_study(Path(sets_directory), name)
        print_method_comparison(study)
        plot_auc_by_factor_count(study, axes[0])
        plot_error_by_sweep(study, axes[1])
        plot_weights(study, axes[2])
        plot_trace(study, axes[3])
    figure.savefig(figure_path, dpi=90)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
