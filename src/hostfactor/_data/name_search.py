"""A vectorized prefilter for searches among the names of all genes of a view."""

from collections.abc import Iterable, Sequence

import numpy as np

_ALPHANUMERIC_BYTES = list(b"abcdefghijklmnopqrstuvwxyz0123456789")


def prefilter_names(names: Sequence[str], prefixes: Iterable[str]) -> list[int]:
    """Return the indices of a superset of the `names` that start with one of `prefixes`, in any letter case.

    Only the first two bytes are compared, and a name passes if it starts with anything but an ASCII letter or digit.
    This is several times faster than one string operation per name.
    """
    text = np.frombuffer("\0".join(["", *names, "\0"]).encode(errors="replace").lower(), np.uint8)
    starts = np.flatnonzero(text == 0)[:-2] + 1
    if len(starts) != len(names):  # A name contains the separator.
        return list(range(len(names)))
    is_accepted = np.ones((256, 256), bool)
    is_accepted[_ALPHANUMERIC_BYTES] = False
    is_accepted[:, 128:] = True  # The letter case of other alphabets is not folded.
    for prefix in prefixes:
        is_accepted[tuple(prefix.lower().encode()[:2])] = True
    return np.flatnonzero(is_accepted[text[starts], text[starts + 1]]).tolist()
