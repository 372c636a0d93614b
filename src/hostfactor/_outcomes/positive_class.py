"""The default positive class of a binary outcome: the one whose label is less like that of a control."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from hostfactor._data.name_matching import split_words

MAX_ABBREVIATION_LENGTH = 4


class ControlRank(IntEnum):
    """How clearly a label names the control. "latent" is the control beside "active", but not beside "healthy"."""

    CASE = -1
    UNKNOWN = 0
    COMPARATOR = 1
    NEGATIVE = 2
    CONTROL = 3
    HEALTHY = 4


_CASE_WORDS = (
    r"cases?|patients?|diseased?|sick|ill|infected|affected|active|acute|severe|critical|symptomatic|tumou?r|cancer"
    r"|malignant|metasta\w+|diagnosis|dead|died|death|deceased|fatal|relapsed?|event|positive|pos|yes|true"
)
# Controls that have a condition, and abbreviations that can also name a disease or a cell type, as HD can.
_COMPARATOR_WORDS = (
    r"others?|od|rest|only|latent|ltbi?|asymptomatic|asymp?t?|mild|benign|stable|inactive|remission|recovered|cured"
    r"|convalescent|convalescence|surviv(ors?|ed|al)|alive|living|censored|discharged|good|favou?rable|low|sirs"
    r"|contacts?|adjacent|pre|before|naive|lean|hd|hv|nc|nl|nr|nt|ctl|n|h"
)
_CONTROL_WORDS = (
    r"controls?|ctrls?|ctr|cntr?l|con|hcs?|normals?|wt|wild ?type|mock|placebo|sham|vehicle|dmso|pbs|saline|reference"
    r"|ref|scrambled?|baseline|normo\w+"
)
# All patterns apply to lowercase words that are separated by single spaces. The first that matches decides.
_RANK_PATTERNS = [
    (rank, re.compile(pattern))
    for rank, pattern in (
        # These are diagnoses, although they contain a negation.
        (ControlRank.CASE, r"\b(non ?(small|hodgkin|alcoholic)|(triple|gram|smear|culture) neg)"),
        (ControlRank.CASE, r"\b(not? |non ?|un|ab)(healthy|well|normal|surviv|favou?rable|stable|recovered|cured)"),
        (ControlRank.HEALTHY, r"\b(healthy|health$|well$)"),
        (ControlRank.CONTROL, rf"\b({_CONTROL_WORDS})\b"),
        (ControlRank.NEGATIVE, r"^non|\b(not?|non|never|without|absent|false|neg|negative)\b|(neg|negative|free)$"),
        (ControlRank.NEGATIVE, r"\bun(?!known|specified|classified|differentiated)\w{3,}ed\b"),
        (ControlRank.COMPARATOR, rf"\b({_COMPARATOR_WORDS})\b"),
        (ControlRank.CASE, rf"\b({_CASE_WORDS})\b"),
    )
]


def select_positive_class(classes: Sequence[Any]) -> Any:
    """Return the one of two sorted `classes` that is not the control, or the second if the labels do not say."""
    first, second = classes
    if not isinstance(first, str):
        return second
    first_words = _split_label(first)
    second_words = _split_label(second)
    if _is_negation(first_words, second_words):
        return first if _rank_words(second_words) > ControlRank.UNKNOWN else second
    if _is_negation(second_words, first_words):
        return second if _rank_words(first_words) > ControlRank.UNKNOWN else first
    first_rank = _rank_words(first_words)
    second_rank = _rank_words(second_words)
    if first_rank == second_rank:
        # A shared word may have decided both ranks, as in "WT infected" and "WT mock".
        first_rank = _rank_words([word for word in first_words if word not in second_words])
        second_rank = _rank_words([word for word in second_words if word not in first_words])
    return first if first_rank < second_rank else second


def _split_label(label: str) -> list[str]:
    """Split `label` into words without digits, with a trailing sign as a word, as in "HIV-"."""
    spelled = re.sub(r"\(?[-−–]\)?$", " neg", re.sub(r"\(?\+\)?$", " pos", label))
    return split_words(re.sub(r"\d+", " ", spelled))


def _is_negation(words: list[str], other_words: list[str]) -> bool:
    """Return whether `words` are `other_words` with a negating prefix, as "norecurrence" and "afebrile" are."""
    other = "".join(other_words)
    prefixes = ["no", "non", "not"]
    # Before an abbreviation, a letter is a qualifier, as in ATB for active TB.
    if len(other) > MAX_ABBREVIATION_LENGTH:
        prefixes += ["un", "in", "ab", "a"]
    return bool(other) and any("".join(words) == prefix + other for prefix in prefixes)


def _rank_words(words: list[str]) -> ControlRank:
    text = " ".join(words)
    return next((rank for rank, pattern in _RANK_PATTERNS if pattern.search(text)), ControlRank.UNKNOWN)
