"""List the targets, and say whether each can run on this machine."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    from polyfuse.core.plugins import discovery, registry

    rows = [("TARGET", "DEVICE", "STATUS", "DETAIL")]
    for name in registry.names():
        plugin = registry.plugin(name)
        status, device = plugin.status(), "?"
        if name == registry.REFERENCE:
            device = "any"
        elif target := plugin.target_class:
            device = target.device_type + (" (default)" if target.is_default else "")
        rows.append((name, device, status.availability.value, " ".join(status.detail.split())))
    for name in discovery.first_party():
        if name not in registry.names():
            rows.append((name, name, "not installed", discovery.install_command(name)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0
