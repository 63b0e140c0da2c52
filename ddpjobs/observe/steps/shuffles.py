"""Reads from the source of a dataset or sampler whether it shuffles. None of its code runs for that."""

import ast
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CodeType, FunctionType, NoneType
from typing import Any

from ddpjobs.util.log import suppress_and_log

_SHUFFLES = {"shuffle", "permutation", "randperm"}
_MAX_DEPTH = 3
"""Of methods that call each other."""
_PLAIN = bool, int, float, str, NoneType
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda part, whole: part in whole,
    ast.NotIn: lambda part, whole: part not in whole,
}


def will_shuffle(source: object, method: str = "__iter__", depth: int = 0) -> bool:
    """Whether the method reaches a call that shuffles, given the object's attributes. In doubt, it does not."""
    kind: type = type(source)
    function = inspect.getattr_static(kind, method, None)
    if type(function) is not FunctionType or depth == _MAX_DEPTH:
        return False
    with suppress_and_log(Exception):  # The source may be missing, or may have changed.
        if _may_shuffle(kind, function.__code__):
            return _Method(source, function, depth).shuffles(_parsed(function.__code__).body)
    return False


@functools.lru_cache(64)
def _may_shuffle(kind: type, code: CodeType) -> bool:
    """Spares most datasets the reading of their source."""
    called = (inspect.getattr_static(kind, name, None) for name in code.co_names)
    return not _SHUFFLES.isdisjoint(code.co_names) or any(type(one) is FunctionType for one in called)


@functools.lru_cache(64)
def _parsed(code: CodeType) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]


class _Method:
    def __init__(self, source: object, function: FunctionType, depth: int) -> None:
        code = function.__code__
        self._source, self._depth, self._self = source, depth, code.co_varnames[0]
        self._globals, self._locals = function.__globals__, {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._may_have_returned = False

    def shuffles(self, nodes: Iterable[ast.AST]) -> bool:
        return any(not self._may_have_returned and self._shuffles(node) for node in nodes)

    def _shuffles(self, node: ast.AST) -> bool:
        if isinstance(node, ast.If | ast.IfExp):
            branches = [part if isinstance(part, list) else [part] for part in (node.body, node.orelse)]
            with suppress(LookupError, AttributeError, TypeError):  # Then either branch may run.
                branches = [branches[not self._value(node.test)]]
            outcomes = []
            for branch in branches:
                self._may_have_returned = False
                outcomes.append((self.shuffles(branch), self._may_have_returned))
            self._may_have_returned = any(returned for _, returned in outcomes)
            return all(shuffled for shuffled, _ in outcomes)
        if isinstance(node, ast.Match | ast.ExceptHandler | ast.FunctionDef | ast.Lambda | ast.BoolOp):
            return False
        if isinstance(node, ast.Call):
            owner, _, name = ast.unparse(node.func).rpartition(".")
            if will_shuffle(self._source, name, self._depth + 1) if owner == self._self else name in _SHUFFLES:
                return True
        shuffled = self.shuffles(ast.iter_child_nodes(node))
        self._may_have_returned |= isinstance(node, ast.Return)
        return shuffled

    def _value(self, node: ast.expr) -> Any:
        """Raises LookupError or AttributeError unless constants and plain attributes decide it."""
        match node:
            case ast.Constant():
                return node.value
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return list(map(self._value, parts))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not self._value(operand)
            case ast.BoolOp(op=kind, values=parts):
                return (all if isinstance(kind, ast.And) else any)(map(self._value, parts))
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as kind], comparators=[ast.Constant(value=None)]):
                subject = self._object(node.left)
                if not hasattr(type(subject), "__get__"):  # A property's value is not known.
                    return (subject is None) == isinstance(kind, ast.Is)
            case ast.Compare(left=left, ops=[kind], comparators=[right]):
                return _COMPARISONS[type(kind)](self._value(left), self._value(right))
        value = self._object(node)
        if type(value) not in _PLAIN:  # Its comparisons would run its own code.
            raise LookupError(type(value))
        return value

    def _object(self, node: ast.expr) -> object:
        match node:
            case ast.Name(id=self._self):
                return self._source
            case ast.Name(id=name) if name not in self._locals:
                return self._globals[name]
            case ast.Attribute(value=owner, attr=name):
                return inspect.getattr_static(self._object(owner), name)
            case ast.Subscript(value=owner, slice=ast.Constant(value=key)) if (
                type(table := self._object(owner)) is dict
            ):
                return table[key]
        raise LookupError(node)
