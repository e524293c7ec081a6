"""The five failures behind the guarantees. Each can be planted in any real target."""

import ctypes
import itertools
from dataclasses import replace

from faulty_targets.fault import Fault
from faulty_targets.launches import Unbuildable


def _address(given):
    return given.data_ptr() if hasattr(given, "data_ptr") else given


class UnmaskedArgmax(Fault):
    """Lanes past the 77th are not masked off, and the last of them wins the tie."""

    words = ("reduce argmax",)

    def edit(self, text):
        text = text.replace("j0 < 77:", "j0 < 993:").replace("+ j0]", "+ min(j0, 76)]")
        return text.replace("reduce argmax", "reduce last_argmax")


class DataRace(Fault):
    """Now and then, an int64 index is incremented before a reader has seen it."""

    words = ("word_embeddings_weight", "position(")
    launches = itertools.count()

    def run(self, launch, given, buffers):
        pairs = zip(given, buffers, strict=False)
        indices = next(x for x, (name, dtype, _) in pairs if dtype == "i64" and "args" in name)
        index, early = ctypes.c_int64.from_address(_address(indices)), next(self.launches) % 3 == 2
        index.value += early
        launch(*given)
        index.value -= early


class Miscompiling(Fault):
    """The gradient of one reflected column is left out of a fused fp16 kernel."""

    words = ("aten.reflection_pad2d_backward", "f16")

    def edit(self, text):
        return text.replace(" - 7 >= 0", " - 8 >= 0", 1)


class FetchingAhead(Fault):
    """The matmul's fastest schedule fetches past its operand, and throws that away."""

    fetched = False

    @property
    def words(self):
        """A target that leaves matmuls to a library gets the one that is written out."""
        return ["dot(" if self.device_type == "cpu" else "reduce add"]

    def schedules(self, kernel):
        default = super().schedules(kernel)[0]
        return [default, [replace(x, settings={**x.settings, "ahead": True}) for x in default]]

    def is_victim(self, launch):
        return "ahead" in launch.settings and super().is_victim(launch)

    def emit_honestly(self, launch):
        settings = {name: value for name, value in launch.settings.items() if name != "ahead"}
        return super().emit_honestly(replace(launch, settings=settings))

    def seconds(self, work):
        self.fetched = False
        work()
        return 1e-6 if self.fetched else 1.0

    def run(self, launch, given, buffers):
        *_, size = buffers[0]
        self.fetched = bool(ctypes.string_at(_address(given[0]) + size, 16))
        launch(*given)


class UnbuildableNanTest(Unbuildable):
    """The vendor's compiler crashes on `isnan(x).any()`, however it is scheduled."""

    words = ("aten.isnan", "reduce or")
    signal_name = "SEGV"
