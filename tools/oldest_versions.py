"""Print the lowest version of each dependency in these pyproject.toml files, for pip.

python oldest_versions.py FILE ...
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

LEFT_OUT = {"polyfuse", "torch"}


def pins(file: Path) -> set[str]:
    declared = map(Requirement, tomllib.loads(file.read_text())["project"]["dependencies"])
    return {
        f"{requirement.name}=={bound.version}"
        for requirement in declared
        for bound in requirement.specifier
        if bound.operator == ">=" and requirement.name not in LEFT_OUT
    }


if __name__ == "__main__":
    print(*sorted({pin for file in sys.argv[1:] for pin in pins(Path(file))}))
