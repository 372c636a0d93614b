"""The charts that compare a model with published signatures, and the networks of several models."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._evaluation import Metrics
from hostfactor._evaluation.signatures import COMPARISONS_KEY, METRIC_LABELS, get_metric_key, select_overall_records
from hostfactor._plotting.chart import (
    BLUE,
    FOREGROUND,
    GRAY,
    RED,
    Axis,
    CategoryAxis,
    Chart,
    Heatmap,
    Labels,
    plot_forest,
)
from hostfactor.interpretation._comparison import Comparison, Member
from hostfactor.interpretation._names import NUISANCE_KINDS

# Only this many comparisons, of the signatures that do best, are described and plotted. The table has all.
MAX_DESCRIBED_SIGNATURES = 5
CHART_TITLE = "Shared networks"
# The chart's colors end beyond the largest similarity, so that the text in a cell stays legible.
COLOR_LIMIT = 1.6


def select_best_records(metrics: Metrics) -> list[Metrics]:
    """Select the overall comparisons of the best signatures, each for the class in which it does best."""
    best_records: dict[str, Metrics] = {}
    for record in sorted(select_overall_records(metrics), key=_get_metric, reverse=True):
        if get_metric_key(record):
            best_records.setdefault(record["signature"], record)
    return list(best_records.values())[:MAX_DESCRIBED_SIGNATURES]


def _get_metric(record: Metrics) -> float:
    return record.get(get_metric_key(record) or "", 0.0)


def get_record_metric_label(record: Metrics) -> str:
    return METRIC_LABELS[get_metric_key(record) or "auc"]


def build_signature_chart(outcome_name: str, metrics: Metrics) -> Chart:
    """Draw a forest plot of the paired differences, with a row per signature and cohort."""
    best_records = select_best_records(metrics)
    records = [
        record
        for best in best_records
        for record in metrics[COMPARISONS_KEY]
        if "difference" in record
        and (record["signature"], record.get("class")) == (best["signature"], best.get("class"))
    ]
    has_cohorts = len(records) > len(best_records)
    labels = [
        f"{record['signature']}: {record['cohort']}" if has_cohorts else record["signature"] for record in records
    ]
    intervals = np.array([[record["difference_lower"], record["difference_upper"]] for record in records])
    return plot_forest(
        title=f"The model against published signatures: {outcome_name}",
        x_axis=Axis(f"{get_record_metric_label(records[0])}: model minus signature"),
        y_axis=CategoryAxis("", labels),
        estimates=np.array([record["difference"] for record in records]),
        intervals=intervals,
        colors=np.select([intervals[:, 0] > 0, intervals[:, 1] < 0], [BLUE, RED], GRAY).tolist(),
        null_value=0,
        caption="Paired differences with 95% intervals. Blue favors the model, and red the signature.",
    )


def format_member(comparison: Comparison, network: pd.Series, member: Member) -> str:
    is_reversed = network[f"sign:{comparison.studies[member.study].name}"] < 0
    return f"{member.factor + 1}{' (reversed)' if is_reversed else ''}"


class SharedNetworks(NamedTuple):
    """The networks that two or more models have, with the nuisances last. Two fields have a column per model."""

    networks: pd.DataFrame
    numbers: pd.DataFrame
    similarities: FloatArray


def tabulate_shared_networks(comparison: Comparison) -> SharedNetworks:
    """Find each shared network's number in each model, and its mean similarity to those in the other models."""
    shared = comparison.networks[comparison.networks["n_models"] > 1]
    shared = shared.sort_values("kind", key=lambda kinds: kinds.isin(NUISANCE_KINDS), kind="stable")
    numbers = pd.DataFrame("", shared.index, [study.name for study in comparison.studies])
    similarities = np.zeros(numbers.shape)
    for row, (number, network) in enumerate(shared.iterrows()):
        cluster = comparison.clusters[number - 1]
        for member in cluster:
            numbers.iloc[row, member.study] = format_member(comparison, network, member)
            others = [comparison.get_similarity(member, other) for other in cluster if other != member]
            similarities[row, member.study] = np.abs(others).mean()
    return SharedNetworks(shared, numbers, similarities)


def build_shared_network_chart(comparison: Comparison) -> Chart | None:
    """Plot which models have each shared network, or return None if there is none."""
    shared, numbers, similarities = tabulate_shared_networks(comparison)
    if shared.empty:
        return None
    rows, columns = np.nonzero(numbers.to_numpy() != "")
    names = [
        f"{name} [{kind}]" if kind in NUISANCE_KINDS else name for name, kind in shared[["name", "kind"]].to_numpy()
    ]
    cells = Heatmap(columns, rows, values=similarities[rows, columns], color_limit=COLOR_LIMIT, value_name="similarity")
    return Chart(
        title=CHART_TITLE,
        x_axis=CategoryAxis("model", numbers.columns.tolist()),
        y_axis=CategoryAxis("", names),
        marks=[cells, Labels(columns, rows, texts=numbers.to_numpy()[rows, columns].tolist(), color=FOREGROUND)],
        caption="Each cell has the network's number in that model. A darker color means a higher similarity to the "
        "rest of its row. A reversed network's score has the opposite sign.",
        is_full_width=True,
    )
