"""What a pass may know besides the program."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

from polyfuse.core.ir.buffer import Buffer, Role
from polyfuse.core.ir.kernel import Kernel, Store
from polyfuse.core.ir.program import Program, Step
from polyfuse.core.options import Options
from polyfuse.core.passes.flatten import fingerprint, flatten
from polyfuse.core.target.interface import Capabilities, Target


@dataclass(frozen=True, eq=False)
class Offer:
    """A candidate kernel that can replace `steps`, at the position of `anchor`, one of them."""

    steps: tuple[Step, ...]
    anchor: Step
    kernel: Kernel

    @property
    def results(self) -> list[Buffer]:
        """The library calls' results, which the program must allocate if the kernel wins."""
        return [root for root in self.kernel.writes if root.role is Role.RESULT]


@dataclass(frozen=True)
class Context:
    """`frozen` are the positions of the inputs that `freezing` takes for constants.

    `activations` are those of a backward program that nothing else holds, so that it frees them.
    `is_faster` times an offer against the steps that it would replace, under `max-autotune`.
    """

    target: Target
    options: Options = field(default_factory=Options)
    frozen: frozenset[int] = frozenset()
    is_faster: Callable[[Offer], bool] | None = None
    activations: frozenset[int] = frozenset()
    _estimates: dict[Hashable, float | None] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def capabilities(self) -> Capabilities:
        return self.target.capabilities()

    def has_plain_stores(self, kernel: Kernel) -> bool:
        """A scatter that only overwrites is like any store, unless its target keeps it in order."""
        modes = ("set",) if self.capabilities.ordered_scatter else ("set", "last")
        return all(x.mode in modes for x in kernel.accesses if isinstance(x, Store))

    def estimate(self, kernel: Kernel) -> float | None:
        """The target's estimate of a kernel's seconds. A model's layers repeat their kernels."""
        flat = flatten(kernel, self.capabilities, specialise=True).kernel
        if (key := fingerprint(flat)) not in self._estimates:
            self._estimates[key] = self.target.estimate(flat)
        return self._estimates[key]


Pass = Callable[[Program, Context], Program]
