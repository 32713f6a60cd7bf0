"""What `import megaflow` offers, and what it costs."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import megaflow


def loaded_by(statement):
    program = f"import sys; {statement}; print(*{{name.partition('.')[0] for name in sys.modules}})"
    return set(
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    )


def test_importing_the_package_loads_no_library():
    assert loaded_by("import megaflow") - loaded_by("pass") - sys.stdlib_module_names == {"megaflow"}


def test_no_public_name_loads_a_heavy_library():
    heavy = {"torch", "docker", "pyarrow", "numpy", "transformers", "aliyunsdkcore", "botocore", "aiokafka"}

    assert not loaded_by("from megaflow import *") & heavy


def test_type_checkers_see_the_names_that_are_exported():
    nodes = ast.walk(ast.parse(Path(megaflow.__file__).read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("megaflow.")]
    typed = {alias.asname: node.module for node in imports for alias in node.names}

    assert typed.keys() == set(megaflow.__all__)
    assert all(getattr(megaflow, name) is getattr(sys.modules[module], name) for name, module in typed.items())


def listed_members():
    page = (Path(__file__).parents[2] / "docs/reference/client.md").read_text()
    table = page.partition("## The public surface")[2].partition("\n## ")[0]
    rows = [[re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:3]] for line in re.findall(r"\n\| `.*", table)]
    return {name: set(members) for names, members in rows for name in names}


def members_of(public):
    own = [vars(public), inspect.get_annotations(public)] if isinstance(public, type) else []
    return {name for names in own for name in names if not name.startswith(("_", "model_"))}


def test_the_manual_lists_every_public_name_and_member_and_no_other():
    found = {name: members_of(getattr(megaflow, name)) for name in megaflow.__all__}
    found["LoadedTask"] &= {"name"}  # Its fields are shared with the loaders.

    assert listed_members() == found
