"""Every public function says what it takes and gives, with an example that fits the signatures."""

import ast
import inspect
import re
import textwrap
from functools import reduce

import pytest

import cb_transformers as cbt

FUNCTIONS = {name: each for name in cbt.__all__ if inspect.isfunction(each := getattr(cbt, name))}
FUNCTIONS |= {
    f"{name}.from_backbone": getattr(cbt, name).from_backbone
    for name in cbt.__all__
    if hasattr(getattr(cbt, name), "from_backbone")
}


def example(public):
    found = re.search(r"```python\n(.*?)```", public.__doc__, re.DOTALL)
    return found and textwrap.dedent(found[1])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_args_returns_and_an_example(name):
    function = FUNCTIONS[name]
    signature, listed = inspect.signature(function), re.findall(r"^ +\**(\w+): ", function.__doc__, re.MULTILINE)
    assert set(signature.parameters) <= set(listed)
    assert ("Returns:" in function.__doc__) == (signature.return_annotation is not None)
    assert name in example(function)


@pytest.mark.parametrize(
    "name", [name for name in sorted({*cbt.__all__, *FUNCTIONS}) if example(FUNCTIONS.get(name) or getattr(cbt, name))]
)
def test_an_example_calls_what_exists_and_shows_true_values(name):
    code = example(FUNCTIONS.get(name) or getattr(cbt, name))
    for call in (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)):
        if re.fullmatch(r"cbt(\.\w+)+", path := ast.unparse(call.func)):
            called = reduce(getattr, path.split(".")[1:], cbt)
            inspect.signature(called).bind(*call.args, **{each.arg: each.value for each in call.keywords})
    for expression, value in re.findall(r"^(cbt.*)  # (.*)$", code, re.MULTILINE):
        assert eval(expression) == float(value)
