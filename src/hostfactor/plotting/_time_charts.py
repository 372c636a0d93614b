"""The chart of a network's scores over time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hostfactor._arrays import FloatArray
from hostfactor._associations.design import VISIT_NUMBER_PATTERN
from hostfactor._data.metadata import MetadataColumn
from hostfactor._plotting.chart import Axis, Chart, Line, Mark, Points, make_distinct_colors
from hostfactor.plotting._score_charts import list_classes

MAX_PLOTTED_SUBJECTS = 40
# More distinct times than this are binned.
MAX_TIME_POINTS = 30


def parse_times(column: MetadataColumn) -> FloatArray:
    """Parse numbers, or labels that differ only in one number, such as "day 3". Other columns give only NaN."""
    if not column.levels:
        return np.array([value if isinstance(value, float) else np.nan for value in column.values])
    numbers_by_level = {level: VISIT_NUMBER_PATTERN.findall(str(level)) for level in column.levels}
    templates = {VISIT_NUMBER_PATTERN.sub("", str(level)) for level in column.levels}
    if len(templates) > 1 or any(len(numbers) != 1 for numbers in numbers_by_level.values()):
        return np.full(len(column.values), np.nan)
    return np.array([np.nan if value is None else float(numbers_by_level[value][0]) for value in column.values])


def tabulate_visits(time: MetadataColumn, groups: Sequence[Any] | None, classes: MetadataColumn | None) -> pd.DataFrame:
    """Tabulate the subject, time, binned time and class of the samples that have them, indexed by sample row."""
    n_samples = len(time.values)
    subject_codes = np.arange(n_samples) if groups is None else pd.factorize(np.array(groups, object))[0]
    visits = pd.DataFrame({"subject": subject_codes, "time": parse_times(time)})
    visits["class"] = "" if classes is None else pd.Categorical(classes.values, list_classes(classes))
    visits = visits[visits["subject"] >= 0].dropna().sort_values("time", kind="stable")
    visits["binned_time"] = visits["time"]
    if visits["time"].nunique() > np.clip(len(visits) / 3, 1, MAX_TIME_POINTS):
        n_bins = int(np.clip(len(visits) // 10, 2, 8))
        bins = pd.qcut(visits["time"], n_bins, duplicates="drop", labels=False)
        visits["binned_time"] = visits.groupby(bins)["time"].transform("mean")
    return visits


def build_time_course_chart(
    network_label: str, time_name: str, visits: pd.DataFrame, scores: FloatArray, *, has_subject_lines: bool = True
) -> Chart:
    """Plot each class's mean of one network's `scores` at the times of `tabulate_visits`, and some single subjects."""
    scores = scores[visits.index]
    subjects, times, binned_times = (visits[name].to_numpy() for name in ("subject", "time", "binned_time"))
    class_codes, labels = pd.factorize(visits["class"], sort=True)
    subjects_per_class = MAX_PLOTTED_SUBJECTS // max(len(labels), 1) if has_subject_lines else 0
    subject_marks: list[Mark] = []
    mean_marks: list[Mark] = []
    for code, (label, color) in enumerate(zip(labels, make_distinct_colors(len(labels)), strict=True)):
        is_in_class = class_codes == code
        for subject in np.sort(pd.unique(subjects[is_in_class])[:subjects_per_class]):
            is_plotted = is_in_class & (subjects == subject)
            subject_marks.append(Line(times[is_plotted], scores[is_plotted], color=color, width=0.3))
        class_times, time_codes = np.unique(binned_times[is_in_class], return_inverse=True)
        means = np.bincount(time_codes, scores[is_in_class]) / np.bincount(time_codes)
        mean_marks.append(Line(class_times, means, color=color, label=str(label), width=3))
        mean_marks.append(Points(class_times, means, color=color))
    return Chart(
        title=f"Course of {network_label}",
        x_axis=Axis(time_name),
        y_axis=Axis("Score"),
        marks=subject_marks + mean_marks,
    )
