"""The comparison of published signatures with the model, as a section of a report and as lines for the terminal."""

from collections.abc import Mapping

import pandas as pd

from hostfactor._evaluation import Metrics
from hostfactor._evaluation.signatures import (
    COMPARISONS_KEY,
    METRIC_LABELS,
    get_metric_key,
    is_reversed,
    select_overall_records,
)
from hostfactor._formatting import format_count
from hostfactor.plotting._comparison_charts import build_signature_chart, get_record_metric_label, select_best_records
from hostfactor.report._page import BulletList, Element, ListItem, Section, Table


def build_signature_section(metrics: Mapping[str, Metrics]) -> Section | None:
    """Present each outcome's comparisons with published signatures, or return None if there are none."""
    elements: list[Element] = []
    for outcome_name, outcome_metrics in metrics.items():
        if COMPARISONS_KEY not in outcome_metrics:
            continue
        if len(metrics) > 1:
            elements.append(f"For {outcome_name}:")
        elements.append(BulletList([ListItem(line) for line in describe_comparisons(outcome_metrics)]))
        if select_best_records(outcome_metrics):
            elements.append(build_signature_chart(outcome_name, outcome_metrics))
        elements.append(_build_table(outcome_name, outcome_metrics[COMPARISONS_KEY]))
    return Section("Signatures", elements, id="signatures") if elements else None


def describe_comparisons(metrics: Metrics) -> list[str]:
    """Describe in one sentence each how the best signatures compare with the model, over all samples."""
    lines = [_describe_record(record) for record in select_best_records(metrics)]
    overall_records = select_overall_records(metrics)
    n_unevaluated = sum(get_metric_key(record) is None for record in overall_records)
    n_omitted = len(overall_records) - n_unevaluated - len(lines)
    if n_omitted:
        lines.append(f"{format_count(n_omitted, 'further comparison', 'is', 'are')} in the table.")
    if n_unevaluated:
        lines.append(f"{format_count(n_unevaluated, 'signature')} could not be evaluated in these samples.")
    return lines


def _format_estimate(record: Metrics, key: str, sign: str = "") -> str:
    return f"{record[key]:{sign}.3f} ({record[f'{key}_lower']:{sign}.3f} to {record[f'{key}_upper']:{sign}.3f})"


def _describe_record(record: Metrics) -> str:
    subject = record["signature"] + (f" for {record['class']}" if "class" in record else "")
    text = f"{subject}: {get_record_metric_label(record)} {_format_estimate(record, get_metric_key(record) or '')}"
    if record["absent_genes"]:
        text += f", without {record['absent_genes'].count(',') + 1} of its {record['n_genes']} genes"
    if is_reversed(record):
        return f"{text}. That is worse than chance, so its signs may be for the opposite outcome."
    conclusion = "The two do not clearly differ"
    if record["difference_lower"] > 0:
        conclusion = "The model is better"
    elif record["difference_upper"] < 0:
        conclusion = "The signature is better"
    return f"{text}. {conclusion}: model minus signature is {_format_estimate(record, 'difference', '+')}."


def _build_table(outcome_name: str, records: list[Metrics]) -> Table:
    rows = []
    for record in records:
        row: dict[str, object] = {name: record[name] for name in ("signature", "cohort", "class") if name in record}
        key = get_metric_key(record)
        if key is not None:
            label = METRIC_LABELS[key]
            row["samples"] = record["n_samples"]
            row[label] = _format_estimate(record, key)
            row[f"model's {label}"] = round(record[f"model_{key}"], 3)
            row["model minus signature"] = _format_estimate(record, "difference", "+")
        rows.append(row)
    frame = pd.DataFrame(rows).assign(genes=[record["n_genes"] for record in records])
    frame["absent genes"] = [record["absent_genes"].replace(",", ", ") for record in records]
    caption = "Both are evaluated on the same samples. A signature that was trained on these samples is favored."
    return Table(f"Published signatures: {outcome_name}", frame, caption)
