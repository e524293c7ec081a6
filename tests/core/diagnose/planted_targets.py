"""The five failures behind the guarantees, each planted in any real target.

`planted_targets:WildArgmax_cuda` is the cuda target with that fault. Where the fault is in the
code, the IR is edited on its way to the target's own emitter.
"""

import ctypes
import functools
import itertools
from dataclasses import replace

from polyfuse.core.ir.parser import parse
from polyfuse.core.ir.printer import to_text
from polyfuse.core.plugins import registry


class Planted:
    is_default = False

    def is_victim(self, launch):
        return all(word in to_text(launch.kernel) for word in self.words)

    def edit(self, text):
        return text

    def emit(self, launch):
        if not self.is_victim(launch):
            return super().emit(launch)
        (kernel,) = parse(self.edit(to_text(launch.kernel))).steps
        source = super().emit(replace(launch, kernel=kernel))
        buffers = [[b.name, str(b.dtype), b.span.hint * b.dtype.itemsize] for b in kernel.buffers]
        return replace(source, facts={**source.facts, "victim": buffers})

    def load(self, source, artifact):
        launch = super().load(source, artifact)
        if "victim" not in source.facts:
            return launch

        def planted(*given):
            addresses = [x.data_ptr() if hasattr(x, "data_ptr") else x for x in given]
            memory = [(*b, at) for b, at in zip(source.facts["victim"], addresses, strict=False)]
            self.run(lambda: launch(*given), memory)

        return planted

    def run(self, launch, memory):
        launch()


class WildArgmax(Planted):
    """Lanes past the 77th are not masked off, and the last of them wins the tie."""

    words = ("reduce argmax",)

    def edit(self, text):
        text = text.replace("j0 < 77:", "j0 < 993:").replace("+ j0]", "+ min(j0, 76)]")
        return text.replace("reduce argmax", "reduce last_argmax")


class Racing(Planted):
    """Now and then, an int64 index is incremented before a reader has seen it."""

    words = ("word_embeddings_weight", "position(")
    launches = itertools.count()

    def run(self, launch, memory):
        address = next(at for name, dtype, _, at in memory if dtype == "i64" and "args" in name)
        index, early = ctypes.c_int64.from_address(address), next(self.launches) % 3 == 2
        index.value += early
        launch()
        index.value -= early


class Miscompiling(Planted):
    """The gradient of one reflected column is left out of a fused fp16 kernel."""

    words = ("aten.reflection_pad2d_backward", "f16")

    def edit(self, text):
        return text.replace(" - 7 >= 0", " - 8 >= 0", 1)


class Overreading(Planted):
    """The product's fastest schedule fetches past its operand, and throws that away."""

    fetched = False

    @property
    def words(self):
        """A target that leaves matrix products to a library gets the one that is written out."""
        return ["reduce dot" if self.capabilities().products else "reduce add"]

    def schedules(self, kernel):
        default = super().schedules(kernel)[0]
        return [default, [replace(x, settings={**x.settings, "ahead": True}) for x in default]]

    def is_victim(self, launch):
        return "ahead" in launch.settings and super().is_victim(launch)

    def emit(self, launch):
        settings = {name: value for name, value in launch.settings.items() if name != "ahead"}
        source = super(Planted, self).emit(replace(launch, settings=settings))
        if not self.is_victim(launch):
            return source
        size = launch.kernel.buffers[0].span.hint * launch.kernel.buffers[0].dtype.itemsize
        return replace(source, facts={**source.facts, "victim": [["", "", size]]})

    def seconds(self, work):
        self.fetched = False
        work()
        return 1e-6 if self.fetched else 1.0

    def run(self, launch, memory):
        ((*_, size, address),) = memory
        self.fetched = bool(ctypes.string_at(address + size, 16))
        launch()


class Unbuildable(Planted):
    """The vendor's compiler crashes on `isnan(x).any()`, however it is scheduled."""

    words = ("aten.isnan", "reduce or")

    def build(self, sources, workshop):
        if any("victim" in source.facts for source in sources):
            workshop.run(["sh", "-c", "ulimit -c 0; kill -s SEGV $$"])
        return super().build(sources, workshop)


@functools.cache
def __getattr__(name):
    fault, _, base = name.partition("_")
    if fault not in globals() or not base:
        raise AttributeError(name)
    real = registry.plugin(base).target_class
    return type(name, (globals()[fault], real), {})
