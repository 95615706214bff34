"""What the script's source shows and no run does: calls that are made for their effect, and tests of a batch's size."""

import ast
import copy
import linecache
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

Dotted = tuple[str, ...]
_SIZE = "<size>"


class Statements(NamedTuple):
    """Those in the functions of one file that call something and drop the result."""

    lines: dict[str, set[int]]  # by the last name of what they call
    callees: set[Dotted]  # such as `wandb.run.log`
    imports: dict[str, Dotted]  # what the names stand for that functions import


class SizeTest(NamedTuple):
    """A comparison of one dimension's size with something that is no size, such as `len(x) < self.batch_size`."""

    dim: int
    code: CodeType

    def differs(self, frame: FrameType, one: int, other: int) -> bool:
        """False also if it needs a variable that the frame has yet to assign."""
        try:
            first, second = (eval(self.code, frame.f_globals, {**frame.f_locals, _SIZE: n}) for n in (one, other))
        except Exception:
            return False
        return isinstance(first, bool) and first is not second


@cache
def _functions_in(file: str) -> list[ast.FunctionDef]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since the import
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


@cache
def statements_in(file: str) -> Statements:
    found = Statements(defaultdict(set), set(), {})
    for node in (node for function in _functions_in(file) for node in ast.walk(function)):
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


@cache
def size_tests_in(code: CodeType) -> dict[int, list[SizeTest]]:
    """By the line that reads the size, which may give it a name for later lines."""
    found = defaultdict(list)
    for function in (each for each in _functions_in(code.co_filename) if each.name == code.co_name):
        names = dict(_named_sizes(function))
        for comparison in _comparisons(function):
            blanking = _Blanking(names)
            test = ast.Expression(blanking.visit(copy.deepcopy(comparison)))
            if len(blanking.reads) == 1 and not any(isinstance(each, ast.Call) for each in ast.walk(test)):
                [(line, dim)] = blanking.reads
                found[line].append(SizeTest(dim, compile(ast.fix_missing_locations(test), code.co_filename, "eval")))
    return dict(found)


def _dim_read_by(node: ast.AST) -> int | None:
    match node:
        case ast.Call(ast.Name("len")):
            return 0
        case ast.Call(ast.Attribute(attr="size"), [ast.Constant(int(dim))]):
            return dim
        case ast.Subscript(whole, ast.Constant(int(dim))) if _is_shape(whole):
            return dim
    return None


def _is_shape(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr="shape") | ast.Call(ast.Attribute(attr="size"), []):
            return True
        case ast.Subscript(whole, ast.Slice(None)):
            return _is_shape(whole)
    return False


def _named_sizes(function: ast.FunctionDef) -> Iterator[tuple[str, tuple[int, int]]]:
    for node in (each for each in ast.walk(function) if isinstance(each, ast.Assign)):
        target, value = node.targets[0], node.value
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        if isinstance(target, ast.Tuple) and _is_shape(value):
            dims: list[int | None] = list(range(len(names)))
        else:
            dims = list(map(_dim_read_by, value.elts if isinstance(value, ast.Tuple) else [value]))
        for name, dim in zip(names, dims):
            if isinstance(name, ast.Name) and dim is not None:
                yield name.id, (value.lineno, dim)


def _comparisons(function: ast.FunctionDef) -> Iterator[ast.expr]:
    for node in ast.walk(function):
        match node:
            case ast.Compare():
                yield node
            case ast.Call(ast.Name("min" | "max"), [first, second]):
                yield ast.Compare(first, [ast.Lt()], [second])


class _Blanking(ast.NodeTransformer):
    def __init__(self, names: dict[str, tuple[int, int]]) -> None:
        self._names = names
        self.reads: list[tuple[int, int]] = []  # each with its line and its dimension

    def visit(self, node: ast.AST) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in self._names:
            self.reads.append(self._names[node.id])
        elif (dim := _dim_read_by(node)) is not None:
            self.reads.append((node.lineno, dim))  # type: ignore[attr-defined]
        else:
            return self.generic_visit(node)  # type: ignore[return-value]
        return ast.Name(_SIZE, ast.Load())
