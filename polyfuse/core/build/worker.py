"""The child process behind `Workshop.call`. It imports only what it is asked to run."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any


def serve(connection: Connection[Any, Any], patience: float) -> None:
    """Answer each request with (True, result) or (False, traceback).

    It ends when the parent leaves, or has asked nothing for `patience` seconds.
    """
    while connection.poll(patience):
        try:
            function, arguments, folder, path, variables = connection.recv()
        except EOFError:
            return
        try:
            _imitate_parent(folder, path, variables)
            module, _, name = function.partition(":")
            result = getattr(importlib.import_module(module), name)(*pickle.loads(arguments))
            answer = pickle.dumps((True, result))
        except Exception:
            answer = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(answer)


def _imitate_parent(folder: str, path: list[str], variables: dict[str, str | None]) -> None:
    os.chdir(folder)
    sys.path.extend(entry for entry in path if entry not in sys.path)
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    # If a compiler's subprocesses inherited the connection, the parent would not see a crash.
    os.set_inheritable(descriptor, False)
    serve(Connection(descriptor), float(sys.argv[2]))
