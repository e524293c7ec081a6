"""Every shape of loop gives the interpreter's results, whatever the sizes and the threads."""

from pathlib import Path

import pytest

from polyfuse.targets.cpu import tuning

TEXTS = (Path(__file__).parent / "loops.ir").read_text().split("\n\n")[1:]
NAMES = [text.split("kernel ")[1].split("(")[0] for text in TEXTS]
SIZES = [(0, 5), (3, 0), (1, 1), (5, 16), (37, 131), (2, 20011), (4099, 19)]


@pytest.fixture(scope="module")
def kernels(any_bench):
    return any_bench.build(TEXTS)


@pytest.mark.parametrize("name", NAMES)
def test_loop_agrees_with_the_interpreter(kernels, threads, name):
    threads(3)
    built = kernels[name]
    for n, m in SIZES if built.kernel.sizes else SIZES[:1]:
        built.check(n=n, m=m, gain=1.5, step=2**40)


@pytest.fixture
def all_large(monkeypatch):
    """Every buffer is prefetched or stored non-temporally, as large ones are."""
    for threshold in ("PREFETCH_ABOVE_BYTES", "NONTEMPORAL_ABOVE_BYTES", "ODD_ROW_BYTES"):
        monkeypatch.setattr(tuning, threshold, 0)


def test_nontemporal_stores_and_prefetches_change_no_result(any_bench, all_large, threads):
    threads(3)
    for built in any_bench.build(TEXTS).values():
        for n, m in SIZES[:5] if built.kernel.sizes else SIZES[:1]:
            built.check(n=n, m=m, gain=1.5, step=2**40)


@pytest.fixture(scope="module")
def text_of(bench):
    return lambda name: bench.emit([TEXTS[NAMES.index(name)]])[1][0].text


def test_strided_loads_with_64_bit_indices_agree_with_the_interpreter(bench):
    bench.build([TEXTS[NAMES.index("spaced")]], narrow=False)["spaced"].check(n=37)


@pytest.mark.slow
def test_loops_with_64_bit_indices_agree_with_the_interpreter(any_bench):
    names = ["strides", "padded", "wrapped", "gathered", "one_hot", "row_reductions", "pooled"]
    for built in any_bench.build([TEXTS[NAMES.index(x)] for x in names], narrow=False).values():
        built.check(n=37, m=131)


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("transposed", "transpose(tile", "scatter"),
        ("short_last_axis", "sweep<{lanes}", "scatter"),
        ("interleaved", "store_interleaved(b_b", "store_interleaved(b_gaps"),
        ("interleaved_scans", "store_interleaved", "store_every"),
        ("interleaved_softmax", "store_interleaved", "store_every"),
        ("short_interleaved_rows", "load_short_rows<{lanes}, 10>", "gather"),
        ("interleaved_in_two_places", "store_interleaved", "store_every"),
        ("rotated_in_place", "store_interleaved", "store_every"),
        ("unpacked", "store_interleaved", "gather"),
        ("resampled", "gather_runs", "gather("),
        ("repeated", "load_repeated<{lanes}, 13>", "gather"),
        ("masked_runs", "gather_runs(b_h", "gather("),
        ("long_light_loops", "true, 4>", "true>"),
        ("one_hot", "sweep<{lanes}", "iota<i64"),
        ("row_reductions", "sweep<{lanes}", "gather"),
        ("column_reductions", "Welford", "gather"),
        ("whole_sum", "row_team.join", "gather"),
        ("embedding_mean", "load<{lanes}>(b_table", "gather"),
        ("scatter_rows", "store<Add>", "scatter<"),
        ("norm_backward", "RowSums", "scatter"),
        ("row_scans", "Running<", "gather"),
        ("short_rows", "store_short_rows<{lanes}, 10>(b_y", "across_lanes"),
        ("short_rows_in_place", "store_short_rows<{lanes}, 21>(b_x", "scatter"),
        ("short_wide_rows", ", 5>(b_x", ", 6>(b_gaps"),
        ("many_nests", "void nest2", "void nest3"),
        ("widened", "sweep<{lanes}", "scatter"),
        ("column_argmax", "sweep<{lanes}", "gather"),
    ],
)
def test_loop_takes_its_fast_form(bench, text_of, name, present, absent):
    code = text_of(name)
    assert present.format(lanes=bench.register_bytes // 4) in code
    assert absent not in code


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("two_halves", "store_nontemporal(b_y", "store(b_y"),
        ("odd_rows", "store_nontemporal(b_z", "store_nontemporal(b_h"),
        ("odd_rows", "sweep_aligned<{lanes}>(b_y", "store(b_y"),
        ("softmax", "sweep_aligned<{lanes}>(b_y", "store(b_y"),
        ("row_scans", "Running<", "sweep_aligned"),
        ("narrow_column_sums", "prefetch<{lanes}>(b_x + 4 * i +", "gather"),
        ("embedding_mean", "[&](i64 j, i64 i)", "gather"),
        ("embedding_centred", "k_later, where", "gather"),
        ("bags_by_number", "k_later, where", "[&](i64 j, i64 i)"),
        ("channel_sums", "(b_x + 600 * c + 1800 * i + j + 3600, where", "+ 1024, where"),
        ("stencil", "(b_x + 64 * i + j + 1088, where", "(b_x + 64 * i + j + 1024, where"),
        ("shuffled", "prefetch<{lanes}>(b_x + 120 * i + j + 1136, where", "scatter"),
        ("reflected", "prefetch<{lanes}>(b_x + 64 * i", "prefetch<{lanes}>(b_x - 64 * i"),
        ("groups", "prefetch<{lanes}>(b_x + 40 * c + 120 * i", "gather"),
    ],
)
def test_large_loop_takes_its_fast_form(bench, all_large, text_of, name, present, absent):
    test_loop_takes_its_fast_form(bench, text_of, name, present, absent)


def test_names_and_origins_cannot_break_the_source(bench):
    text = """origin 1 "aten.add" "blocks\\n#error */" "model.py \\\\"
kernel int(for_: f32[sweep], team: f32[sweep], __linux__: f32[sweep]) -> (v0: f32[sweep]):
  parallel i < sweep:
    v0[i] = for_[i] + team[i] * __linux__[i]  @1
"""
    built = bench.build([text])["int"]
    assert "aten.add" in built.text
    built.check(sweep=21)
