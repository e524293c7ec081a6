"""Column sums join a kernel that walks the same data by rows."""

from support import after, ir

from polyfuse.core.passes.sum_across_rows import sum_across_rows

BOTH_WAYS = """
    program main(x: f32[256, 256]):
      temporary rows: f32[256]
      temporary columns: f32[256]
      kernel by_rows:
        parallel i0 < 256:
          for j0 < 256:
            total = reduce add(x[i0, j0])
          rows[i0] = total
      kernel by_columns:
        parallel i0 < 256:
          for j0 < 256:
            total = reduce add(x[j0, i0])
          columns[i0] = -total
      return rows, columns
"""


def test_the_data_is_read_once_for_both_sums():
    expected = """
        program main(x: f32[256, 256]):
          temporary by_columns__sum0: f32[256]
          temporary rows: f32[256]
          temporary columns: f32[256]
          kernel by_columns__clear:
            parallel i0 < 256:
              by_columns__sum0[i0] = 0
          kernel by_rows:
            parallel i0 < 256:
              for j0 < 256:
                element = x[i0, j0]
                total = reduce add(element)
                by_columns__sum0[j0] add= element
              rows[i0] = total
          kernel by_columns__finish:
            parallel i0 < 256:
              columns[i0] = -by_columns__sum0[i0]
          return rows, columns
    """
    assert after(sum_across_rows, BOTH_WAYS, sums_across_rows=True, local_bytes=1024) == ir(
        expected
    )


def test_a_target_that_cannot_accumulate_quickly_keeps_two_kernels():
    assert after(sum_across_rows, BOTH_WAYS, local_bytes=1024) == ir(BOTH_WAYS)


def test_totals_that_do_not_fit_in_local_memory_are_left_alone():
    assert after(sum_across_rows, BOTH_WAYS, sums_across_rows=True, local_bytes=1023) == ir(
        BOTH_WAYS
    )


def test_only_sums_are_taken_that_way():
    before = BOTH_WAYS.replace("add(x[j0, i0])", "max(x[j0, i0])")
    assert after(sum_across_rows, before, sums_across_rows=True, local_bytes=1024) == ir(before)
