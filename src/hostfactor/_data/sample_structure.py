"""The subjects and cohorts of a fit's samples, which a model saves so that tests of those samples respect them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from hostfactor._arrays import IndexArray


@dataclass(frozen=True)
class SampleStructure:
    """The code of each training sample's group and cohort, and a checksum of the sample ids in their order."""

    id_checksum: int
    groups: IndexArray | None
    cohorts: IndexArray | None

    @classmethod
    def from_codes(
        cls, sample_ids: Sequence[str], groups: IndexArray | None, cohorts: IndexArray | None
    ) -> SampleStructure | None:
        """Record the codes, or return None if there are neither groups nor cohorts."""
        return None if groups is None and cohorts is None else cls(_compute_checksum(sample_ids), groups, cohorts)

    def has_samples(self, sample_ids: Sequence[str]) -> bool:
        return _compute_checksum(sample_ids) == self.id_checksum


def _compute_checksum(sample_ids: Sequence[str]) -> int:
    return zlib.crc32("\n".join(sample_ids).encode(errors="replace"))
