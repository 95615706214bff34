"""A place in the user's code keeps its name when the interpreter has specialised that code."""

import pytest
from lightning_pipe.rows.doubt import current_site

LIBRARY = """
class Operand:
    def __radd__(self, other):
        return site()

    __getitem__ = __call__ = __radd__
    __abs__ = lambda self: site()
    value = property(__abs__)
"""


@pytest.mark.parametrize(
    "expression", ["sum([x])", "abs(x)", "x[0]", "x(0)", "x.value", "1 + x", "next(map(abs, [x]))"]
)
def test_warm_code_has_the_sites_of_cold_code(expression):
    names = {"__name__": "torch.anything", "site": current_site}
    exec(LIBRARY, names)
    step, operand = eval(f"lambda x: {expression}"), names["Operand"]()
    [(code, _)] = {step(operand) for _ in range(3000)}
    assert code is step.__code__
