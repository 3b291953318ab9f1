"""The syntax and policy gates, on test sources that are parsed and never executed."""

import ast
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratchet.kernel.experiment.python_modules import DEFAULT_ALLOWED_MODULES
from ratchet.sandbox import package_data
from ratchet.sandbox.inside.candidate import static_checks

IMPORTS = [*DEFAULT_ALLOWED_MODULES, "numpy", "helper"]
HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.fixture(scope="module")
def check_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checks")

    def check_source(source, name="solution.py", imports=IMPORTS):
        path = os.fspath(directory / name)
        (directory / name).write_bytes(source.encode())
        report = static_checks.check_files({path: imports}, ["helper"])
        if "gate" in report:
            return report["gate"], report["reason"].removeprefix(f"{directory}/")
        return "passed", report["fingerprints"][path]

    return check_source


ALLOWED_SOURCES = [
    "import re\nWORD = re.compile('a')",
    "from re import compile\nWORD = compile('a')",
    "import numpy as np, urllib.parse\nfrom collections.abc import Sequence\nnp.linalg.norm([1])",
    "def f(input, open):\n    return input + open",
    "def f(rows):\n    input = rows[0]\n    return lambda: [input for vars in rows if vars]",
    "def f(input):\n    input = input.strip()\n    return input",
    "def eval(tree):\n    return eval(tree.left)",
    "class help: pass\nhelp()",
    "input = 3\ndef f():\n    return input",
    "def f(bin, node):\n    return bin.load + node.open + node.system + node.eval()",
    "import helper\nfrom helper import load, Bin\nhelper.save(load(), Bin.load)",
    "from . import sibling\nfrom .store import save",
    "import json\ndef f(stream):\n    return json.load(stream)",
    "class A:\n    def __eq__(self, other):\n        return self.__dict__ == vars(other)",
    "class A:\n    def visit(self, kind):\n        return getattr(self, 'on_' + kind)(self.sys)",
    "def f(bin):\n    return getattr(bin, 'load', 0), type(bin).__name__, bin.__class__",
    "from operator import attrgetter\nkey = attrgetter('load', 'size.open')",
    "from dataclasses import dataclass\n@dataclass\nclass Bar:\n    open: float\n    input: int = 0",
    "if __name__ == '__main__':\n    print('eval(open) # import os')",
    "# -*- coding: latin-1 -*-\nx = 1",
    "\ufeff# coding: utf-8\nx = '\u00e9'",
    "x = 0x" + "f" * 9000,
]
FORBIDDEN_SOURCES = [
    "import os",
    "import math, os.path as p",
    "import mathx",
    "from urllib import request",
    "def f():\n    import subprocess",
    "from random import _os",
    "from numpy import load",
    "from helper import __builtins__",
    "from . import __loader__",
    "eval('1')",
    "\uff45val('1')",
    "run = exec",
    "open = open\nopen('x')",
    "def f(open): pass\nopen('x')",
    "def f(open): pass\ndef g():\n    return open('x')",
    "class A:\n    open = 1\n    def f(self):\n        return open('x')",
    "f'{globals()}'",
    "__import__('os')",
    "().__class__.__base__.__subclasses__()",
    "(x for x in []).gi_frame",
    "import random\nrandom._os",
    "import random\nalias = random\nalias._os",
    "import random\nvars(random)",
    "import random\nrandom.__dict__",
    "import typing\n[typing][0].sys",
    "import numpy as np\nnp.load('x')",
    "import numpy as np\nnp.zeros(1).tofile('x')",
    "getattr(print, '__self__')",
    "getattr(print, '__se' + 'lf__')",
    "getattr(*pair)",
    "fetch = getattr",
    "import operator\noperator.attrgetter('__class__.__base__')",
    "match print:\n    case object(__self__=found): pass",
]


@pytest.mark.parametrize("source", ALLOWED_SOURCES, ids=lambda source: source[:40])
def test_static_check_accepts_ordinary_code(check_source, source):
    gate, reason = check_source(source)
    assert gate == "passed", reason


def test_static_check_accepts_shipped_solutions_and_policies(check_source):
    paths = [*package_data.EXAMPLES.glob("*/solution.py"), *package_data.POLICIES.glob("*.py")]
    assert {check_source(path.read_text())[0] for path in paths} == {"passed"}


@pytest.mark.parametrize("source", FORBIDDEN_SOURCES)
def test_static_check_rejects_forbidden_code_unless_disabled(check_source, source):
    assert check_source(source)[0] == "policy"
    assert check_source(source, imports=None)[0] == "passed"


def test_static_check_reports_first_violating_line(check_source):
    source = "def f(open):\n    return open\ndef g():\n    return open('x')\nimport os\n"
    assert check_source(source) == ("policy", "solution.py:4: open is not allowed")


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("a.py", "x = 1\ndef f(:\n", "a.py:2: "),
        ("a.py", "return 1", "outside function"),
        ("a.py", "# coding: nonsense\n", "a.py:1: unknown encoding"),
        ("a.py", "# coding: utf-7\n# a comment +AAo-print(1)\n", "declares the coding utf-7"),
        ("a.py", "# coding: unicode_escape\n# a comment \\nprint(1)\n", "declares the coding"),
        ("a.json", "{1}", "a.json cannot be parsed"),
    ],
)
def test_syntax_gate_rejects_invalid_source_or_misleading_encoding(check_source, name, source, reason):
    gate, message = check_source(source, name, None)
    assert (gate, reason in message) == ("syntax", True), message


ATOMS = ["open", "eval", "x", "self", "getattr", "vars", "1", "1.0", "True", "'1'", "b'1'", "None"]
EXPRESSION_TEMPLATES = [
    "({} + {})",
    "{}({})",
    "[{}, {}]",
    "[{1} for open in {0}]",
    "({}).load[{}]",
    "(lambda eval: {})({})",
]
expressions = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(str.format, st.sampled_from(EXPRESSION_TEMPLATES), inner, inner),
    max_leaves=5,
)
SOURCE_FRAGMENTS = [
    *ATOMS,
    *"()[]:=.,*\n\r\t\f #\\\u00e9",
    "import ",
    "from ",
    "def ",
    "class ",
    "global ",
    "coding:",
    "hex",
]


@pytest.mark.filterwarnings("ignore")
@HYPOTHESIS_SETTINGS
@given(
    st.one_of(st.text(st.characters(codec="utf-8")), st.lists(st.sampled_from(SOURCE_FRAGMENTS)).map("".join))
)
def test_static_check_returns_verdict_for_any_text(check_source, source):
    assert check_source(source)[0] in ("passed", "syntax", "policy")


@pytest.mark.filterwarnings("ignore")
@HYPOTHESIS_SETTINGS
@given(expressions, expressions)
def test_fingerprints_are_equal_only_when_syntax_trees_are_equal(check_source, first, second):
    is_same_tree = ast.dump(ast.parse(first)) == ast.dump(ast.parse(second))
    assert (check_source(first, imports=None) == check_source(second, imports=None)) == is_same_tree
    assert check_source(f"# note\n\n(  {first}\n)  # note\n", imports=None) == check_source(
        first, imports=None
    )


@pytest.mark.filterwarnings("ignore")
@HYPOTHESIS_SETTINGS
@given(
    expressions,
    st.sampled_from(["exec('')", "x.__globals__", "compile"]),
    st.sampled_from(EXPRESSION_TEMPLATES),
)
def test_static_check_finds_forbidden_expression_in_any_context(check_source, context, forbidden, template):
    assert check_source(f"def f(compile): pass\ny = {template.format(context, forbidden)}")[0] == "policy"


@pytest.mark.parametrize(
    ("source", "is_allowed"),
    [
        ("try:\n    from not_installed.fast import solve\nexcept ImportError:\n    pass\n", True),
        ("import not_installed\n", False),
        ("try:\n    import os\nexcept ImportError:\n    pass\n", False),
        ("try:\n    import not_installed, yaml\nexcept ImportError:\n    pass\n", False),
    ],
)
def test_policy_allows_unlisted_import_only_if_optional_and_not_installed(check_source, source, is_allowed):
    assert check_source(source)[0] == ("passed" if is_allowed else "policy")
