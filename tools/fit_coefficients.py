"""Print polyfuse/core/target/coefficients.py: weighted least squares at Chebyshev nodes."""

import mpmath as mp

mp.mp.dps = 120
HEADER = '''"""Polynomials of the expansions, constant term first.

Printed by tools/fit_coefficients.py, which says what each one approximates.
"""

from polyfuse.core.ir.dtypes import DType

Polynomial = dict[DType, tuple[float, ...]]
'''


def fit(function, low, high, tolerance, weight=None, first=None):
    """The shortest polynomial whose weighted error, relative by default, is within tolerance."""
    nodes = [(low + high + (high - low) * mp.cospi((k + 0.5) / 64)) / 2 for k in range(64)]
    values = [function(x) for x in nodes]
    weights = [weight(y) if weight else 1 / y for y in values]
    fixed = [] if first is None else [first]
    wanted = mp.matrix([w * (y - sum(fixed)) for w, y in zip(weights, values, strict=True)])
    for length in range(3, 40):
        powers = range(len(fixed), length)
        rows = mp.matrix([[w * x**k for k in powers] for w, x in zip(weights, nodes, strict=True)])
        found = mp.lu_solve(rows.T * rows, rows.T * wanted)
        if mp.norm(rows * found - wanted, mp.inf) < tolerance:
            return [*fixed, *found]
    raise ValueError("no polynomial is close enough")


def over_root(function):
    """f(x) / x as a function of x * x."""
    return lambda square: function(mp.sqrt(square)) / mp.sqrt(square)


def scaled_erfc(t):
    x = 3 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


def polynomials(bits, erf_limit, erfc_limit):
    close = mp.mpf(2) ** -(bits + 1)
    return {
        "EXPM1": fit(lambda x: mp.expm1(x) / x, -1, 1, close, first=1),
        "TANH": fit(over_root(mp.tanh), 0, 0.625**2, close, first=1),
        "ERF": fit(over_root(mp.erf), 0, 1, 1.5 * close),
        "ERF_TAIL": fit(
            lambda t: mp.root(mp.erfc(1 + t), 8), 0, erf_limit - 1, close, lambda y: 8 * y**7
        ),
        "ERFC": fit(scaled_erfc, -1, (erfc_limit - 3) / mp.mpf(erfc_limit + 3), 2 * close),
        "ATAN": fit(over_root(mp.atan), 0, 1, close, first=1),
        "LOG": fit(lambda z: 2 * (over_root(mp.atanh)(z) - 1) / z, 0, 0.03, 2 * close),
    }


if __name__ == "__main__":
    tables = {"F32": polynomials(24, 4, 11), "F64": polynomials(53, 6, 28)}
    print(HEADER, "# fmt: off", sep="\n")
    for name in tables["F32"]:
        print(f"{name}: Polynomial = {{")
        for dtype, table in tables.items():
            texts = [f"{float(c):.{9 if dtype == 'F32' else 17}g}," for c in table[name]]
            step = 5 if dtype == "F32" else 3
            lines = (" ".join(texts[k : k + step]) for k in range(0, len(texts), step))
            print(f"    DType.{dtype}: (", *(" " * 8 + line for line in lines), "    ),", sep="\n")
        print("}")
