import pytest
from core.target.interpreting import kernel_of, outputs, random_memory

from polyfuse.core.reference.interpreter import run_kernel
from polyfuse.sdk import is_sum_across_rows, split_sums, sums_across_rows

TEXT = """
kernel k(x: f32[n, 2, 3, m], columns: f32[3 * m], counts: i64[m], rows: f32[n, 2]):
  parallel i < n, h < 2:
    for a < 3, j < m:
      v = x[i, h, a, j]
      total = reduce add(v)
      columns[3 * j + a] add= v
      counts[j if v < -4] add= i64(1)
    rows[i, h] = total
"""


def test_only_additions_to_the_same_elements_from_every_row_are_found():
    (nest,) = kernel_of("""
kernel k(x: f32[9, 9], at: i64[9], a: f32[9], b: f32[9], c: f32[9], d: f32[9], e: f32[1]):
  parallel i < 9:
    for j < 9:
      a[j] add= x[i, j]
      b[i] add= x[i, j]
      c[position(at[j], 9)] add= x[i, j]
      d[j] max= x[i, j]
    e[0] add= x[i, 0]
""").nests
    assert [x.buffer.name for x in nest.accesses if is_sum_across_rows(x, nest)] == ["a", "e"]
    found = sums_across_rows(nest).items()
    assert [(store.buffer.name, stage) for store, stage in found] == [("a", nest.stages[0])]


@pytest.mark.parametrize("n, m", [(0, 5), (1, 1), (4, 0), (37, 11)])
def test_the_two_halves_do_the_work_of_the_whole(n, m):
    kernel = kernel_of(TEXT)
    partial, final = split_sums(kernel)
    assert not sums_across_rows(partial.nests[0])
    assert len(final.nests) == 2
    assert outputs([partial, final], kernel, n=n, m=m) == outputs([kernel], kernel, n=n, m=m)


def test_each_worker_sums_its_share_of_the_rows_into_its_own_row_of_scratch():
    kernel, shares, m = kernel_of(TEXT), [(0, 4), (4, 4), (4, 11)], 5
    partial, final = split_sums(kernel, workers=len(shares))
    memory = random_memory([kernel, final], n=11, m=m)
    by_row = [buffer for buffer in kernel.buffers if buffer.name in ("x", "rows")]
    scratch = [buffer for buffer in partial.buffers if buffer not in kernel.buffers]
    for worker, (first, end) in enumerate(shares):
        own = {buffer: memory[buffer].view(11, -1)[first:end].flatten() for buffer in by_row}
        own |= {buffer: memory[buffer].view(len(shares), -1)[worker].zero_() for buffer in scratch}
        run_kernel(partial, own, {"n": end - first, "m": m})
    run_kernel(final, memory, {"n": 11, "m": m})
    assert [memory[b].tolist() for b in kernel.buffers] == outputs([kernel], kernel, n=11, m=m)


@pytest.mark.parametrize(
    "rows, store", [("parallel i < 9", "y[i] add= x[j]"), ("parallel", "y[j] add= x[j]")]
)
def test_a_kernel_with_no_sum_across_rows_is_not_split(rows, store):
    text = f"kernel k(x: f32[9], y: f32[9]):\n  {rows}:\n    for j < 9:\n      {store}"
    assert split_sums(kernel_of(text)) is None
