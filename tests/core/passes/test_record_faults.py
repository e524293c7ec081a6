"""Checks become masked stores to a record, so that no target sees one."""

import pytest
from support import after, ir

from polyfuse.core.passes.record_faults import record_faults

GATHER = """
    kernel gather(x: f32[4], at: i64[2]) -> (y: f32[2]):
      parallel i0 < 2:
        wanted = at[i0]
        check(wanted, 0, 4, "dimension 0")
        k0 = position(wanted, 4)
        y[i0] = x[k0]
"""


@pytest.mark.parametrize("at", [[0, 3], [1, 4], [-1, 2]])
def test_a_failed_check_stores_a_flag_its_value_and_its_limit(at):
    expected = """
        kernel gather(x: f32[4], at: i64[2], fault_record: i64[3]) -> (y: f32[2]):
          parallel i0 < 2:
            wanted = at[i0]
            bad = (wanted < 0) | (4 <= wanted)
            fault_record[0 if bad] any= 1
            fault_record[1 if bad] any= wanted
            fault_record[2 if bad] any= 5
            k0 = position(wanted, 4)
            y[i0] = x[k0]
    """
    assert after(record_faults, GATHER, given={"at": at}) == ir(expected)


def test_a_program_with_no_check_gets_no_record():
    before = GATHER.replace('check(wanted, 0, 4, "dimension 0")', "")
    assert after(record_faults, before) == ir(before)
