"""Formatting of lists, counts and numbers for messages and reports."""

from collections.abc import Iterable
from typing import Any


def format_items(items: Iterable[object], limit: int = 5) -> str:
    """Quote the first `limit` items, and count the remaining ones: "'a', 'b' and 3 more"."""
    quoted = [repr(str(item)) for item in items]
    text = ", ".join(quoted[:limit])
    if len(quoted) > limit:
        text += f" and {len(quoted) - limit:,} more"
    return text


def join_words(words: Iterable[str], conjunction: str = "and") -> str:
    """Join one or more words as an English list: "a, b and c"."""
    *leading, last = words
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_count(count: int, noun: str, singular_verb: str = "", plural_verb: str = "") -> str:
    """Format `count` with a noun, and optionally a verb, that agree with it: "1 gene is", "2 genes are"."""
    phrase = f"{noun} {singular_verb}" if count == 1 else f"{noun}s {plural_verb}"
    return f"{count:,} {phrase}".rstrip()


def format_number(number: float) -> str:
    """Format `number` with three significant digits and thousands separators."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.12g}"


def format_metric(metrics: dict[str, Any], name: str) -> str:
    """Format the metric `name` with its confidence interval: "0.912 (0.850 to 0.961)"."""
    format_spec = ".3g" if name == "rmse" else ".3f"
    lower, upper = metrics[f"{name}_interval"]
    return f"{metrics[name]:{format_spec}} ({lower:{format_spec}} to {upper:{format_spec}})"


def format_q_value(q_value: float) -> str:
    """Format a false discovery rate with one significant digit, or as a bound where it underflows."""
    return f"q = {q_value:.1g}" if q_value > 1e-300 else "q < 1e-300"
