"""The interface between the core and a target."""

from __future__ import annotations

import abc
import enum
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch.fx import GraphModule

from polyfuse.core.errors import TargetError
from polyfuse.core.ir.buffer import Buffer
from polyfuse.core.ir.dtypes import DType
from polyfuse.core.ir.kernel import Kernel
from polyfuse.core.ir.operations import FLOAT8S

SDK_VERSION = 2
OLDEST_SDK_VERSION = 1

# The fields of Capabilities that SDK 1 had, and the hooks that replace them.
_REPLACED_BY_HOOKS = {
    **dict.fromkeys(("products", "vector_products", "attention"), "route and Target.generates"),
    **dict.fromkeys(("channels_last", "widened_convolutions", "matrix_alignment"), "lowerings"),
    "tuned_products": "route",
    "panel_width": "passes",
    "dense_attention_masks": "rewrite_traced",
}

Launcher = Callable[..., object]
Runner = Callable[[list[Any]], Sequence[Any]]


class Availability(enum.Enum):
    NATIVE = "native"  # the hardware is here
    EMULATED = "emulated"  # the real generated code runs on a CPU runtime, on CPU tensors
    UNAVAILABLE = "unavailable"


@dataclass(frozen=True)
class Status:
    """`detail` names the hardware or the runtime, or says what to install."""

    availability: Availability
    detail: str


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Facts about a target on one device. The defaults suit the simplest target."""

    dtypes: frozenset[DType] = frozenset(DType)
    # Kernels come with the 8-bit floats and their casts. Otherwise those are u8s and arithmetic.
    native_float8: bool = False
    # The derived operations that the target emits itself; the core expands the others.
    derived_operations: frozenset[str] = frozenset()
    # Launchers take addresses, as ints, instead of one-dimensional tensors.
    takes_addresses: bool = False
    # A launch returns before its kernel has run.
    asynchronous: bool = False
    # Stores that collide take effect in row-major order, so scatters are deterministic.
    ordered_scatter: bool = False
    # If above 1, kernels are also specialised for buffers at a multiple of this many bytes.
    alignment: int = 1
    # The most bytes of local arrays that one row may keep between its stages.
    local_bytes: int = 0
    # With fewer rows than `busy_rows`, stages longer than `long_stage` are worth splitting over
    # the device, so the core does not fuse them into a kernel that cannot be split.
    busy_rows: int = 1
    long_stage: int = 1 << 16
    # Softmax over rows longer than this finds the maximum and the sum in one pass.
    online_softmax_above: int | None = None
    # The most nests, and the most buffers, that the core puts in one kernel.
    max_nests: int = 1
    max_buffers: int = 64
    # A stage may accumulate into an element for each of its own iterations, across all rows,
    # about as fast as it can store, and with the same bits on every run.
    sums_across_rows: bool = False
    # PyTorch's library is there when the program runs. If not, every node is generated.
    has_library: bool = True
    # A launcher frees its kernel's memory, so the core keeps none that no program uses.
    unloads: bool = False

    def __new__(cls, **fields: Any) -> Capabilities:
        if gone := sorted(_REPLACED_BY_HOOKS.keys() & fields):
            raise TargetError(
                f"a plugin sets Capabilities.{gone[0]}, which SDK 2 replaces by "
                f"Target.{_REPLACED_BY_HOOKS[gone[0]]}: see the changelog of Polyfuse"
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for dtype in self.dtypes:
            if not isinstance(dtype, DType):
                raise TypeError(f"Capabilities takes types such as DType.F32, not {dtype!r}")
        # The 8-bit floats need no code of the target's, so whatever it lists they go with u8.
        others = frozenset(self.dtypes) - FLOAT8S
        object.__setattr__(self, "dtypes", others | FLOAT8S if DType.U8 in others else others)


class Route(enum.Enum):
    """Who computes a matmul, a convolution or attention."""

    GENERATE = enum.auto()  # the target's own kernel
    LIBRARY = enum.auto()  # PyTorch's operator
    RACE = enum.auto()  # the library, unless `max-autotune` finds the kernel faster


class Point(enum.Enum):
    """A place in the pipeline for a target's own passes."""

    ROUTED = enum.auto()  # Nodes have their routes, and nothing is fused yet.
    FUSED = enum.auto()  # Kernels are final, but memory is not yet reused nor bounds proved.


@dataclass(frozen=True)
class Launch:
    """A flat kernel, and the target's own settings for it, which must be JSON data."""

    kernel: Kernel
    settings: Mapping[str, Any] = field(default_factory=dict)


# Launches that together do one kernel's work, in order. Any buffer that they use and the kernel
# does not is scratch: the core allocates it for each call, uninitialised.
Schedule = Sequence[Launch]


@dataclass(frozen=True)
class Source:
    """A kernel in the target's language: all that `build` and `load` get to see of it.

    `text` is what people read. `binary` is for a target whose compiler takes something else.
    `facts` are JSON data, such as the launch geometry. All of it is part of the cache key.
    """

    name: str
    text: str
    binary: bytes = b""
    facts: Mapping[str, Any] = field(default_factory=dict)


class Workshop(Protocol):
    """Where `Target.build` runs a vendor's compiler, so that it cannot take the program down.

    A failure, a crash or a hang of the child process is raised as `BuildError`.
    """

    @property
    def folder(self) -> Path:
        """An empty folder for this build, removed afterwards."""

    def run(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
        """Run a program in `folder`, with these variables added, and give what it printed."""

    def call(self, function: str, *arguments: Any) -> Any:
        """Call "package.module:name" in a Python worker. Arguments and result are pickled.

        Workers are reused, and import only that module: keep torch out of it, so they start fast.
        """


class Target(abc.ABC):
    """A code generator and its runtime, registered in the entry-point group `polyfuse.targets`.

    The core makes one instance for each device it compiles for, and may call it from any thread.
    `device` is where the tensors are: the CPU, if the target is emulated.
    """

    sdk_version: ClassVar[int]  # the SDK_VERSION that the target was written for
    device_type: ClassVar[str]  # the torch device type that it runs natively on
    is_default: ClassVar[bool] = False  # picked for that device type without being asked for
    emulates_unasked: ClassVar[bool] = False  # asking for its device where there is none emulates
    batch_size: ClassVar[int] = 1  # the most sources that one `build` should be given

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    @abc.abstractmethod
    def status(cls) -> Status:
        """Whether the target can run on this machine."""

    @abc.abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abc.abstractmethod
    def toolchain(self) -> str:
        """All that a build depends on besides its source: compiler, flags, headers, hardware."""

    @abc.abstractmethod
    def emit(self, launch: Launch) -> Source: ...

    @abc.abstractmethod
    def build(self, sources: Sequence[Source], workshop: Workshop) -> Sequence[bytes]:
        """An artifact for each source. Sources may share one; it is then stored once."""

    @abc.abstractmethod
    def load(self, source: Source, artifact: Path) -> Launcher:
        """A function of the kernel's `buffers`, `sizes` and `arguments`, in that order.

        It must do nothing for a nest with no rows. The file may be gone once this returns.
        """

    def joined(self, launchers: Sequence[Launcher]) -> Launcher | None:
        """One function that makes these launches in order, given all of their arguments in a row.

        An asynchronous target may offer it, to spend less time in Python. Give None if any of them
        is not from `load`.
        """
        return None

    def prepare(self, workshop: Workshop) -> None:
        """Do early what builds will need, while a new model is traced and lowered.

        Several threads call it at once. It may be cut short, or not called at all.
        """
        return None

    def hardware(self) -> str:
        """All that a built artifact needs in order to run. This must work with no compiler.

        An exported program's kernels are loaded as they are where this is the same.
        """
        return self.toolchain()

    def rewrite_traced(self, module: GraphModule) -> None:
        """Change Dynamo's graph in place, before AOTAutograd expands its operators."""
        return None

    def rewrite_split(self, forward: GraphModule, backward: GraphModule, visible: int) -> None:
        """Change a training graph's halves. Outputs after the first `visible` are only saved."""
        return None

    def lowerings(self) -> Mapping[Any, Callable[..., Any]]:
        """By ATen overload, lowerings to use in place of the core's. See `sdk.lowering`."""
        return {}

    def passes(self, point: Point) -> Sequence[Callable[..., Any]]:
        """The passes to run at that point of the pipeline. See `sdk.passes`."""
        return ()

    def route(self, kernel: Kernel) -> Route:
        """Who computes this kernel's node, where a library could too."""
        return Route.LIBRARY

    def generates(self, kernel: Kernel) -> bool:
        """Whether the target has code of its own for this kernel's nodes, flat or not.

        If not, it is given their definitions in plain loops.
        """
        return False

    def configuration(self) -> str:
        """The global state that the hooks above read. It is part of a compiled graph's key."""
        return ""

    def schedules(self, kernel: Kernel) -> Sequence[Schedule]:
        """Ways to run a kernel. The first is the default, and `max-autotune` tries them all.

        Put the plainest last: it is tried if the chosen one fails to build. Its sources then have
        the fact `"plain": True`, at which `build` may turn the compiler's optimiser off.
        """
        return [[Launch(kernel)]]

    def estimate(self, kernel: Kernel) -> float | None:
        """About how many seconds a flat kernel would take, if the target can tell.

        Fusion asks where a merged kernel has less parallelism than its parts.
        """
        return None

    def allocator(self) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
        """A function from shape, strides and dtype to an uninitialised tensor on the device."""
        device = self.device
        return lambda shape, strides, dtype: torch.empty_strided(
            shape, strides, dtype=dtype, device=device
        )

    def release_memory(self) -> None:
        """Give the system the memory that is kept for later calls. Kernels may be running."""
        return None

    def library(self, op: str, buffers: Sequence[Buffer]) -> Launcher | None:
        """A replacement for a library call, such as "aten.mm.out", on these operands and results.

        It is a function with the operator's signature.
        """
        return None

    def fault_record(self, length: int) -> torch.Tensor:
        """Zeroed int64s that kernels can write, and that the host can read without waiting."""
        return torch.zeros(length, dtype=torch.int64, device=self.device)

    def synchronize(self) -> None:
        """Wait for every launch so far."""
        return None

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes over `work`, which the tuner passes many times."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    def replayer(self, run: Runner, facts: ReplayFacts) -> Runner | None:
        """For `reduce-overhead`: a function like `run` that replays its recorded launches."""
        return None

    def library_writer(self) -> Any:
        """For `polyfuse build`: a `LibraryWriter`, if the target has one. See `sdk.c_library`."""
        return None


@dataclass(frozen=True)
class ReplayFacts:
    """What a target must know to record a whole program. Numbers are positions of inputs."""

    stable: frozenset[int]  # parameters and the like, whose address seldom changes
    varying: frozenset[int]  # tensors with a symbolic extent, stride or offset
    mutated: frozenset[int]
    returned_views: frozenset[int]  # inputs that an output is a view of
    saved_outputs: frozenset[int]  # outputs that only the backward program will see
    is_backward: bool
    operators: frozenset[str]  # the `op` of each library call, fallback and user's kernel
    # Tells `explain` why the program runs unrecorded.
    give_up: Callable[[str], None]
