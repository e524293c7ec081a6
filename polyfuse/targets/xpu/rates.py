"""The time for each unit of the work in `costs.py`, as `tools/fit_xpu_costs.py` finds it."""

RATES = {
    "bytes": 1.0,
    "bytes again": 1.8,
    "cut lines": 18.0,
    "bytes of the busiest core": 0.8,
    "operations": 0.065,
    "indexing": 0.11,
    "requests": 0.7,
    "shuffles": 2.0,
    "local accesses": 0.2,
    "lines": 13.0,
    "loaded sectors": 6.0,
    "stored sectors": 21.0,
    "atomic sectors": 40.0,
    "rounds": 4.4,
    "cached rounds": 1.2,
    "barriers": 0.4,
    "waves": 1.0,
    "in turn": 0.013,
    "groups": 2000.0,
}
