"""The exceptions and the warning that Polyfuse raises itself."""


class PolyfuseError(RuntimeError):
    """The base of Polyfuse's own errors."""


class TargetError(PolyfuseError):
    """A target is missing, unavailable or ambiguous, or one of its launches failed."""


class BuildError(PolyfuseError):
    """A vendor's compiler refused a kernel, crashed or hung."""


class FallbackError(PolyfuseError):
    """An operator would have run in eager PyTorch although `strict` is set."""


class InvalidIR(PolyfuseError):
    """IR that does not parse, or that breaks one of the IR's rules."""


class PolyfuseWarning(UserWarning):
    """The program runs, but not in the way that was asked for."""
