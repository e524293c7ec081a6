"""All that the core takes from torch's private API, under plain names.

A new release of torch should need changes here alone. `dynamo`, `guards`, `aot_autograd`,
`aot_cache` and `fakes` are slow to import, so loading an export uses none of them.
"""
