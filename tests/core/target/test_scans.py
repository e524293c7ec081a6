import pytest
from core.target.interpreting import kernel_of, outputs

from polyfuse.sdk import Names, split_scan

TEXT = """
combiner compose(a: i64 = 1, b: i64 = 0)(c, d):
  yield a * c, b * c + d
kernel k(x: i64[2, 3, {n}], w: i64[3], y: i64[2, 3, {n}], flag: i64[1]):
  parallel h < 2, i < 3:
    scale = w[i]
    {first}
    for j < {n}:
      v = x[h, i, j] * scale
      {early}
      {scan}
      {output}[h, i, j] = running + v
    {last}
"""


def scan_kernel(n=77, scan="running = scan add(v)", first="", early="", last="", output="y"):
    return kernel_of(
        TEXT.format(n=n, scan=scan, first=first, early=early, last=last, output=output)
    )


def assert_split_agrees(kernel, parts=4, granule=8, **sizes):
    halves = split_scan(kernel, parts, granule)
    assert [half.nests[0].extent for half in halves] == [6 * parts] * 2
    assert outputs(halves, kernel, **sizes) == outputs([kernel], kernel, **sizes)


@pytest.mark.parametrize(
    "scan",
    [
        "running = scan add(v)",
        "running = scan max(-v)",
        "top, running = scan last_argmax(-v, index(j, i64))",
    ],
)
@pytest.mark.parametrize("extent, n", [(77, 77), (96, 96), ("n", 0), ("n", 1), ("n", 131)])
@pytest.mark.parametrize("parts, granule", [(3, 8), (20, 8), (100, 1)])
def test_the_two_halves_do_the_work_of_the_whole(scan, extent, n, parts, granule):
    assert_split_agrees(scan_kernel(extent, scan), parts, granule, n=n)


def test_a_scan_in_place_is_split():
    assert_split_agrees(scan_kernel(output="x"))


@pytest.mark.parametrize("place", ["first", "early", "last"])
def test_a_store_that_reports_a_bad_index_survives(place):
    assert_split_agrees(scan_kernel(**{place: "flag[0 if scale < 0] any= i64(7)"}))


@pytest.mark.parametrize(
    "change",
    [
        {"scan": "gain, running = scan compose(v, v)"},
        {"early": "total = reduce add(v)", "last": "flag[0] any= total"},
        {"early": "v = scan add(v)"},
        {"early": "x[h, i, j] = v"},
        {"early": "x[h, i, j] any= v"},
        {"last": "flag[0] add= scale"},
        {"last": "y[h, i, 0] any= scale"},
        {"first": "scale = y[h, i, 0]"},
    ],
)
def test_what_cannot_be_reordered_or_repeated_is_not_split(change):
    assert split_scan(scan_kernel(**change), 4) is None


def test_one_part_is_no_split():
    assert split_scan(scan_kernel(), 1) is None


def test_splits_that_share_names_have_scratch_of_their_own():
    kernel, names = scan_kernel(), Names()
    first, second = (split_scan(kernel, 4, names=names)[0].writes for _ in range(2))
    assert [buffer.name for buffer in (*first, *second)] == ["totals", "totals1"]
