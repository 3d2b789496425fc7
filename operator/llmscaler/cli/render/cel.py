"""Evaluates the little of CEL that the CRD's rules use, so that no rule is written twice."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from llmscaler.api.base import Json

# With these swapped the syntax is Python's. `~` binds as tightly as `!` does, unlike `not`.
_SPELLINGS = {"&&": " and ", "||": " or ", "!": "~"}
_TOKEN = re.compile(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|!=|&&|\|\||!""")

_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.In: lambda item, items: item in items,
    ast.Mod: operator.mod,
}
_METHODS: dict[str, Callable[..., Any]] = {
    "size": len,
    "matches": lambda text, pattern: re.search(pattern, text, re.ASCII) is not None,
}


class UnknownError(Exception):
    """The rule needs more of CEL than this has."""


def holds(rule: str, value: object) -> bool:
    source = _TOKEN.sub(lambda token: _SPELLINGS.get(token[0], token[0]), rule)
    try:
        tree = ast.parse(source, mode="eval").body
        return bool(_value(tree, {"self": value}))
    except (SyntaxError, LookupError, TypeError, re.error) as error:
        raise UnknownError(rule) from error


def _value(node: ast.expr, scope: Json) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope[name]
        case ast.List(items):
            return [_value(each, scope) for each in items]
        case ast.Attribute(parent, name):
            return _value(parent, scope)[name]
        case ast.UnaryOp(ast.Invert(), operand):
            return not _value(operand, scope)
        case ast.BoolOp(sign, operands):
            combine = all if isinstance(sign, ast.And) else any
            return combine(_value(each, scope) for each in operands)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return _OPERATORS[type(sign)](_value(left, scope), _value(right, scope))
    return _call(node, scope)


def _call(node: ast.expr, scope: Json) -> Any:
    match node:
        case ast.Call(ast.Name("has"), [ast.Attribute(parent, name)]):
            return name in _value(parent, scope)
        case ast.Call(ast.Attribute(items, "all"), [ast.Name(name), test]):
            return all(_value(test, scope | {name: each}) for each in _value(items, scope))
        case ast.Call(ast.Attribute(subject, method), arguments):
            return _METHODS[method](*(_value(each, scope) for each in (subject, *arguments)))
    raise SyntaxError(ast.unparse(node))
