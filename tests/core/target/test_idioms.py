import pytest

from polyfuse.core.ir.parser import parse
from polyfuse.sdk import Reduce, idioms, split_reduction

TEXT = """
combiner almost_max(best: {0} = 0, at: i64 = 0)(other, other_at):
  yield max(best, other), at + other_at
kernel k(x: {0}[77], keep: bool[77]) -> (y: {0}[1]):
  parallel:
    for j < 77:
      v = x[j]
      {1}
    y[0] = a
"""


def kernel(statement, dtype="f32"):
    return parse(TEXT.format(dtype, statement)).steps[0]


def reduction_of(kernel):
    (found,) = (s for s in kernel.statements() if isinstance(s, Reduce))
    return found


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize(
    "operands, unmasked, masked",
    [
        ("v, 0, 1", True, True),
        ("v, 0, select(keep[j], {0}(1), {0}(0))", False, True),
        ("v, 0, select(keep[j], {0}(2), {0}(0))", False, False),
        ("v, 0, v", False, False),
        ("v, v * v, 1", False, False),
    ],
)
def test_welford_needs_moments_of_single_elements(dtype, operands, unmasked, masked):
    found = reduction_of(kernel(f"a, b, c = reduce moments({operands.format(dtype)})", dtype))
    assert idioms.is_moments(found.combiner) and not idioms.is_online_softmax(found.combiner)
    assert (idioms.is_welford(found), idioms.is_welford(found, masked=True)) == (unmasked, masked)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("operands, single", [("v, 1", True), ("v, v", False)])
def test_an_online_softmax_is_recognised_and_is_not_welfords(dtype, operands, single):
    found = reduction_of(kernel(f"a, b = reduce online_softmax({operands})", dtype))
    assert idioms.is_online_softmax(found.combiner) and not idioms.is_moments(found.combiner)
    assert idioms.takes_single_elements(found) == single
    assert not idioms.is_welford(found)


@pytest.mark.parametrize(
    "statement", ["a, b, c = reduce moments(v, 0, 1)", "a, b = reduce online_softmax(v, 1)"]
)
def test_a_split_reduction_takes_masked_elements_and_then_partial_results(statement):
    partial, final = map(reduction_of, split_reduction(kernel(statement), 4))
    assert not idioms.takes_single_elements(partial)
    assert idioms.takes_single_elements(partial, masked=True)
    assert not idioms.takes_single_elements(final, masked=True)


@pytest.mark.parametrize(
    "name, kind",
    [
        ("argmax", ("max", False)),
        ("argmin", ("min", False)),
        ("last_argmax", ("max", True)),
        ("last_argmin", ("min", True)),
        ("almost_max", None),
    ],
)
def test_extremes_are_known_by_identity_and_not_by_name(name, kind):
    found = reduction_of(kernel(f"a, b = reduce {name}(v, index(j, i64))"))
    assert idioms.extreme_kind(found.combiner) == kind


def test_a_plain_maximum_is_no_idiom():
    found = reduction_of(kernel("a = reduce max(v)"))
    assert idioms.extreme_kind(found.combiner) is None
    assert not idioms.takes_single_elements(found, masked=True)
