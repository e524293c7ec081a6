"""The fault record, in which kernels note the checks that failed.

It is a flag, and then two words for each check: a bad value, and the limit plus one.
"""

from dataclasses import dataclass

from polyfuse.core.ir.scalar import Origin


@dataclass(frozen=True)
class FaultSite:
    subject: str
    origin: Origin | None
    is_index: bool


def record_length(sites: int) -> int:
    return 1 + 2 * sites


def site_slots(number: int) -> tuple[int, int]:
    return 1 + 2 * number, 2 + 2 * number
