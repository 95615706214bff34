"""Finds where the script compares the size of a tensor with a number, which no run shows."""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

from lightning_pipe.rows.source import functions_in

_SIZE = "<size>"


class SizeTest(NamedTuple):
    """A comparison of one dimension's size with something that is no size, such as `len(x) < self.batch_size`."""

    dim: int
    code: CodeType
    conditions: tuple[CodeType, ...]  # of the branches that lead to it
    equated: tuple[str, ...]  # the variables that it tests for equality

    def differs(self, frame: FrameType, own: int, whole: int) -> bool:
        """False also if it needs a variable that the frame has yet to assign."""
        if any(_value(each, frame) is False for each in self.conditions):
            return False
        if any(type(value := frame.f_locals.get(name)) is int and value == own for name in self.equated):
            return False  # that is a size too, which a caller has read
        first, second = (_value(self.code, frame, size) for size in (own, whole))
        return first is not None and first is not second


def _value(code: CodeType, frame: FrameType, size: int | None = None) -> bool | None:
    try:
        value = eval(code, frame.f_globals, {**frame.f_locals, _SIZE: size})
    except Exception:
        return None
    return bool(value) if value is None or type(value) in (bool, int, float, str) else None


@cache
def size_tests_in(code: CodeType) -> dict[int, list[SizeTest]]:
    """By the line that reads the size, which may give it a name for later lines."""
    found = defaultdict(list)
    for function in (each for each in functions_in(code.co_filename) if each.name == code.co_name):
        names = dict(_named_sizes(function))
        for comparison, branches in _comparisons(function, ()):
            reads, test = _compiled(comparison, names)
            if len(reads) == 1 and test is not None:
                [(line, dim)] = reads
                conditions = (each for sizes, each in (_compiled(x, names) for x in branches) if each and not sizes)
                sides = [comparison.left, *comparison.comparators] * isinstance(comparison.ops[0], (ast.Eq, ast.NotEq))
                equated = (each.id for each in sides if isinstance(each, ast.Name) and each.id not in names)
                found[line].append(SizeTest(dim, test, tuple(conditions), tuple(equated)))
    return dict(found)


def _compiled(node: ast.expr, names: dict[str, tuple[int, int]]) -> tuple[list[tuple[int, int]], CodeType | None]:
    """The sizes that it reads, and its code with a blank for those. It has none if running it might have effects."""
    blanking = _Blanking(names)
    test = ast.fix_missing_locations(ast.Expression(blanking.visit(copy.deepcopy(node))))
    is_pure = not any(isinstance(each, (ast.Call, ast.Yield, ast.Await)) for each in ast.walk(test))
    return blanking.reads, compile(test, "<test of a size>", "eval") if is_pure else None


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


def _comparisons(node: ast.AST, branches: tuple[ast.expr, ...]) -> Iterator[tuple[ast.Compare, tuple[ast.expr, ...]]]:
    """Each with the conditions under which it is made. Those that only guard an error are left out."""
    match node:
        case ast.Assert() | ast.If(_, [ast.Raise()], []):
            return
        case ast.If(test, body, others):
            yield from _comparisons(test, branches)
            for statements, condition in ((body, test), (others, ast.UnaryOp(ast.Not(), test))):
                parts = condition.values if _is_and(condition) else [condition]  # type: ignore[attr-defined]
                for statement in statements:
                    yield from _comparisons(statement, (*branches, *parts))
            return
        case ast.Compare():
            yield node, branches
        case ast.Call(ast.Name("min" | "max"), [first, second]):
            yield ast.Compare(first, [ast.Lt()], [second]), branches
    for child in ast.iter_child_nodes(node):
        yield from _comparisons(child, branches)


def _is_and(node: ast.AST) -> bool:
    return isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And)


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
