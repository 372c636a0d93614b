"""Matching of a header against column patterns.

A pattern matches regardless of letter case and punctuation, because R and other tools rewrite both. "A|B" matches A or
else B, and {} is a placeholder for a sample name.
"""

import re

from hostfactor._io.column_names import simplify_column_name, simplify_column_names


class HeaderMatcher:
    """A header that is prepared for matching many column patterns."""

    def __init__(self, header: list[str]) -> None:
        self.header = header
        self._simplified_names = simplify_column_names(header)
        self._joined_names = "\n".join(self._simplified_names)

    def find_columns(self, pattern: str) -> dict[int, str]:
        """Map the index of each matching column to the sample name in it, in the order of the alternatives."""
        sample_by_column: dict[int, str] = {}
        for alternative in pattern.split("|"):
            parts = [simplify_column_name(part) for part in alternative.split("{}")]
            if not any(parts) or not all(part in self._joined_names for part in parts):
                continue
            if "{}" in alternative:
                tokens = ["(.+?)" if token == "{}" else token for token in re.findall(r"\{\}|[^\W_]+", alternative)]
                regex = re.compile(r"[\W_]+".join(tokens), re.IGNORECASE)
                matches = map(regex.fullmatch, self.header)
                sample_by_column = sample_by_column | {
                    index: match[1] for index, match in enumerate(matches) if match and index not in sample_by_column
                }
            else:
                names = self._simplified_names
                sample_by_column |= {index: "" for index, name in enumerate(names) if name == parts[0]}
        return sample_by_column

    def find_first_column(self, pattern: str) -> int | None:
        return next(iter(self.find_columns(pattern)), None)
