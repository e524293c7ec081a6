"""Which roundings to 8-bit floats can reach a kernel's other results."""

from __future__ import annotations

from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.scalar import Op


def reused_float8s(kernel: Kernel) -> set[DType]:
    """The 8-bit floats that the kernel both rounds to and widens from.

    A float that is only stored cannot explain an error in another output, such as its scale.
    """
    casts = [s for s in kernel.statements() if isinstance(s, Op) and s.op == "cast"]
    return {op.dtype for op in casts if op.dtype.is_float8} & {op.args[0].dtype for op in casts}
