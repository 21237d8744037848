"""A plain install brings what the package imports, and nothing else."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {"pyro-ppl": "pyro"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_dependencies_are_what_the_package_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["lss"]
    names = (re.match(r"[\w-]+", requirement)[0] for requirement in requirements)
    used = {name for path in (ROOT / "pyhier").rglob("*.py") for name in imported(path)}
    assert used - sys.stdlib_module_names - {"pyhier"} == {
        MODULES.get(name, name.replace("-", "_")) for name in names
    }
