"""The functions in a file of the script, and the calls that they make only for their effect."""

import ast
import linecache
from collections import defaultdict
from functools import cache
from typing import NamedTuple

Dotted = tuple[str, ...]


class Statements(NamedTuple):
    """Those in the functions of one file that call something and drop the result."""

    lines: dict[str, set[int]]  # by the last name of what they call
    callees: set[Dotted]  # such as `wandb.run.log`
    imports: dict[str, Dotted]  # what the names stand for that functions import


@cache
def functions_in(file: str) -> list[ast.FunctionDef]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since the import
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


@cache
def statements_in(file: str) -> Statements:
    found = Statements(defaultdict(set), set(), {})
    for node in (node for function in functions_in(file) for node in ast.walk(function)):
        match node:
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name) as callee) as call):
                # By torch's conventions, the others write to their arguments.
                if not name.endswith("_") and all(keyword.arg != "out" for keyword in call.keywords):
                    found.lines[name].update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
                    found.callees.add(tuple(ast.unparse(callee).split(".")))
            case ast.Import(aliases):
                paths = {each.asname: each.name for each in aliases if each.asname}
                paths |= {(top := each.name.partition(".")[0]): top for each in aliases if not each.asname}
                found.imports.update({name: tuple(path.split(".")) for name, path in paths.items()})
            case ast.ImportFrom(str(module), aliases):
                found.imports.update({each.asname or each.name: (*module.split("."), each.name) for each in aliases})
    return found._replace(lines=dict(found.lines))
