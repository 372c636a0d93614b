"""Kaplan-Meier curves, with censoring marks and the numbers at risk."""

from dataclasses import replace

import numpy as np

from hostfactor._evaluation import Metrics
from hostfactor._evaluation.survival_metrics import RISK_GROUPS
from hostfactor._formatting import format_count
from hostfactor._plotting.chart import FOREGROUND, RED, SKY_BLUE, Axis, Chart, Labels, Mark, StepLine, Ticks

# These differ in lightness too, so that they stay distinct in gray.
RISK_GROUP_COLORS = dict(zip(RISK_GROUPS, (SKY_BLUE, FOREGROUND, RED), strict=True))
SURVIVAL_TICKS = (0, 0.25, 0.5, 0.75, 1)
# The numbers at risk are rows of text below the curves. This is their spacing in units of survival.
AT_RISK_ROW_HEIGHT = 0.075
# The p-value is written above the curves, where none can cross it.
TEST_LABEL_HEIGHT = 1.05
PLOT_HEIGHT = 270
# The time axis extends by this fraction at each end, to leave room for the centered numbers.
TIME_MARGIN = 0.04


def build_kaplan_meier_chart(title: str, time_name: str, groups: dict[str, Metrics], caption: str) -> Chart:
    """Plot the result of `compute_risk_groups`. Result files of version 0.1 have only the curves."""
    marks: list[Mark] = []
    at_risk_times: list[float] = []
    for index, (label, group) in enumerate(groups.items()):
        color = RISK_GROUP_COLORS[label]
        legend = f"{label} ({format_count(group['n_events'], 'event')} in {group['n_samples']:,})"
        marks.append(StepLine([0, *group["time"]], [1, *group["survival"]], color=color, label=legend, width=1.5))
        if "at_risk" in group:
            censored = group["censored"]
            marks.append(Ticks(censored["time"], censored["survival"], color=color))
            at_risk_times = group["at_risk"]["time"]
            rows = np.full(len(at_risk_times), -(index + 1.3) * AT_RISK_ROW_HEIGHT)
            texts = [f"{count:,}" for count in group["at_risk"]["n"]]
            marks.append(Labels(at_risk_times, rows, color=color, texts=texts))
    last_time = max(group["time"][-1] for group in groups.values())
    bottom = 0.0
    if at_risk_times:
        bottom = -(len(groups) + 0.5) * AT_RISK_ROW_HEIGHT
        caption += " Ticks mark censored samples, and the numbers at risk are below the curves."
    return Chart(
        title=title,
        x_axis=Axis(time_name, include=[-TIME_MARGIN * last_time, (1 + TIME_MARGIN) * last_time], ticks=at_risk_times),
        y_axis=Axis("Event-free probability", include=[bottom, 1], ticks=SURVIVAL_TICKS, is_percent=True),
        marks=marks,
        caption=caption,
        numeric_height=PLOT_HEIGHT,
    )


def build_risk_group_chart(time_name: str, metrics: Metrics) -> Chart:
    """Plot the survival of the tertiles of predicted risk, with their log-rank test."""
    caption = "Kaplan-Meier curves, for thirds of the held-out samples by predicted risk."
    chart = build_kaplan_meier_chart(f"Risk groups: {time_name}", time_name, metrics["risk_groups"], caption)
    p_value = metrics.get("log_rank_p")
    if p_value is None:
        return chart
    text = f"log-rank p = {p_value:.1g}" if p_value > 1e-300 else "log-rank p < 1e-300"
    last_time = max(group["time"][-1] for group in metrics["risk_groups"].values())
    label = Labels([last_time / 2], [TEST_LABEL_HEIGHT], color=FOREGROUND, texts=[text])
    caption = f"{chart.caption} The test treats the samples as independent, so rely on the interval of the C-index."
    return replace(chart, marks=[*chart.marks, label], caption=caption)
