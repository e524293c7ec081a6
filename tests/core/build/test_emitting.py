import pytest
import torch
from shell_target import ShellTarget

from polyfuse.core.build.emitting import emit
from polyfuse.core.errors import BuildError
from polyfuse.sdk import Kernel, Launch


def test_text_in_place_of_a_source_is_named():
    target = type("Terse", (ShellTarget,), {"emit": lambda self, launch: "text"})
    with pytest.raises(BuildError, match=r"Terse\.emit gave a str"):
        emit(target(torch.device("cpu")), [Launch(Kernel("empty", ()))])
