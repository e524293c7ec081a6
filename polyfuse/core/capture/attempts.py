"""Error handling for warm starts and other shortcuts: after any failure, the long way is taken."""

import contextlib
import logging
from collections.abc import Iterator

LOG = logging.getLogger("polyfuse.warm")


class Uncacheable(Exception):
    """The graph depends on something that another process could not compare."""


@contextlib.contextmanager
def attempt(what: str) -> Iterator[None]:
    """Log any error, such as one from a change in torch's private API, and go on."""
    try:
        yield
    except Exception as error:
        LOG.info("cannot %s: %s", what, error, exc_info=not isinstance(error, Uncacheable))
