"""What a schedule must know of a GPU. Build workers import this: keep torch out."""

from __future__ import annotations

from dataclasses import dataclass

# The KiB that one block may opt in to, by compute capability.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KIB = 99  # sm_86, sm_89 and sm_120


def shared_bytes(capability: int) -> int:
    return _SHARED_KIB.get(capability, _LEAST_SHARED_KIB) << 10


@dataclass(frozen=True)
class Gpu:
    capability: int
    processors: int

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.capability)

    @property
    def multiplies_in_shared_memory(self) -> bool:
        """Whether `tl.dot` reads its operands there, rather than from registers."""
        return 90 <= self.capability < 120

    @property
    def has_descriptors(self) -> bool:
        """Whether to use the TMA. Later GPUs have one too, but the tiles suit only this one."""
        return self.capability == 90

    @property
    def overlaps(self) -> bool:
        """Whether a launch can start while the one before it ends."""
        return self.capability >= 90
