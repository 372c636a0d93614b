"""A function for each chart of the reports. Each returns a `Figure`, which displays in a notebook and has `savefig`.

Displaying or saving a figure needs the extra 'plots'.
"""

from hostfactor._plotting.figure import Figure
from hostfactor.plotting._model_plots import (
    plot_clinical_weights,
    plot_factor_count,
    plot_gene_selection,
    plot_loading_matrix,
    plot_loadings,
    plot_objective,
    plot_prediction_shares,
    plot_shared_networks,
    plot_trace,
    plot_tree,
    plot_variance,
    plot_view_shares,
    plot_weights,
)
from hostfactor.plotting._sample_plots import (
    plot_associations,
    plot_factor,
    plot_gene,
    plot_heatmap,
    plot_links,
    plot_nonlinear_term,
    plot_scores,
    plot_time_course,
)
from hostfactor.plotting._validation_plots import (
    plot_auc_over_time,
    plot_brier_over_time,
    plot_calibration,
    plot_confusion,
    plot_predictions,
    plot_risk_groups,
    plot_roc,
    plot_signatures,
    plot_subgroups,
)

__all__ = [
    "Figure",
    "plot_associations",
    "plot_auc_over_time",
    "plot_brier_over_time",
    "plot_calibration",
    "plot_clinical_weights",
    "plot_confusion",
    "plot_factor",
    "plot_factor_count",
    "plot_gene",
    "plot_gene_selection",
    "plot_heatmap",
    "plot_links",
    "plot_loading_matrix",
    "plot_loadings",
    "plot_nonlinear_term",
    "plot_objective",
    "plot_prediction_shares",
    "plot_predictions",
    "plot_risk_groups",
    "plot_roc",
    "plot_scores",
    "plot_shared_networks",
    "plot_signatures",
    "plot_subgroups",
    "plot_time_course",
    "plot_trace",
    "plot_tree",
    "plot_variance",
    "plot_view_shares",
    "plot_weights",
]
