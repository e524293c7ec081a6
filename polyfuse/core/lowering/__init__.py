"""ATen operators to loop IR, one file for each family. Importing the package registers them."""

from polyfuse.core.lowering import (  # noqa: F401
    activations,
    arithmetic,
    copies,
    factories,
    foreach,
    functions,
    gathers,
    interpolation,
    library,
    losses,
    norms,
    padding,
    pooling,
    random,
    reductions,
    scans,
    scatters,
    softmax,
    views,
)
