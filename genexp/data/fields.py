"""Fields such as `prompt` and `target`. Each names a column, or is a Jinja template over the row."""

import re
from collections.abc import Callable
from typing import Any

import jinja2
import jinja2.filters
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from genexp.core.errors import GenexpError, describe
from genexp.data.row import Row, cell, is_blank, is_nan

_ONE_EXPRESSION = re.compile(r"\{\{-?((?:(?!\{\{|\}\}).)*?)-?\}\}", re.DOTALL)


def _as_output(value: Any) -> Any:
    """Return what a template prints for a value."""
    if value is None:
        raise ValueError("a value is null, and would read 'None'. Write `{{ column or '' }}` to allow that")
    return "" if is_nan(value) else value


_SANDBOX = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_as_output
)
_SANDBOX.globals = {"range": _SANDBOX.globals["range"]}  # the other globals would hide columns of their names


def _whole_number(value: Any, *args: Any, **options: Any) -> int:
    """Jinja's `int` gives 0 for whatever it can't read, and 0 is a valid label. A given default still applies."""
    if args or options:
        return jinja2.filters.do_int(value, *args, **options)
    if jinja2.filters.do_int(value, 0) != jinja2.filters.do_int(value, 1):
        raise ValueError(f"`int` got {value!r}, which is not a number")
    return jinja2.filters.do_int(value)


_LABEL_SANDBOX = _SANDBOX.overlay()
_LABEL_SANDBOX.filters = {**_SANDBOX.filters, "int": _whole_number}


class Field:
    """One field of the data spec. Call it with a row to get its value. `columns` lists the columns that it needs."""

    def __init__(self, key: str, source: str) -> None:
        self.key = key
        self.columns = [source]
        self.shown: list[str] = []
        """The columns that a template prints with no condition or default."""
        self._variables: list[str] = []
        self._is_expression = False
        self._render: Callable[[dict[str, Any]], Any] | None = None
        if "{{" in source or "{%" in source:
            try:
                self._compile(source)
            except jinja2.TemplateSyntaxError as error:
                raise GenexpError(f"`{key}` is not a valid template: {error.message}") from None

    @property
    def is_column(self) -> bool:
        return self._render is None

    def __call__(self, row: Row) -> Any:
        """Return the field's value, or None where every column that it uses is empty."""
        cells = {name: cell(row, name) for name in self.columns}
        if cells and all(map(is_blank, cells.values())):
            return None
        if self._render is None:
            return cells[self.columns[0]]
        return self._rendered(row, {name: "" if is_nan(value) else value for name, value in cells.items()})

    def evaluate(self, row: Row, convert: Callable[[Any], Any]) -> Any:
        """Return the template's value over cells that `convert` has been applied to, even if they are all empty."""
        return self._rendered(row, {name: convert(cell(row, name)) for name in self.columns})

    def require_one_expression(self) -> None:
        if not self._is_expression:
            raise GenexpError(f"`{self.key}` must be one condition, such as level > 2 and topic == 'maths'")

    def _rendered(self, row: Row, cells: dict[str, Any]) -> Any:
        variables = {name: cells[name] for name in self._variables} | {"row": {**row.values, **cells}}
        try:
            value: Any = self._render and self._render(variables)
            if isinstance(value, jinja2.Undefined):
                str(value)  # raises, naming what is missing
            return list(value) if hasattr(value, "__next__") else value
        except Exception as error:
            raise GenexpError(f"{row.origin}: the `{self.key}` template failed. {describe(error)}") from None

    def _compile(self, source: str) -> None:
        sandbox = _LABEL_SANDBOX if self.key in ("label", "prediction") else _SANDBOX
        tree = sandbox.parse(source)
        self._variables = sorted(jinja2.meta.find_undeclared_variables(tree) - {"row"})
        subscripted = [_column(node) for node in tree.find_all(nodes.Getitem)]
        self.columns = self._variables + [name for name in subscripted if name]
        printed: list[str | None] = []
        for statement in tree.body:
            if isinstance(statement, nodes.Output):
                printed += map(_column, statement.nodes)
        self.shown = [name for name in dict.fromkeys(printed) if name and name in self.columns]
        # A lone expression keeps its type, which is how a template yields a list.
        if expression := _ONE_EXPRESSION.fullmatch(source):
            self._is_expression = True
            self._render = sandbox.compile_expression(expression[1], undefined_to_none=False)
        else:
            self._render = sandbox.from_string(source).render


def _column(node: nodes.Node) -> str | None:
    """Return the column that a node reads, if it is `name` or `row['name']`, with or without a filter."""
    if isinstance(node, nodes.Filter) and node.node and node.name not in ("default", "d"):
        return _column(node.node)
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        return node.arg.value if isinstance(node.node, nodes.Name) and node.node.name == "row" else None
    return node.name if isinstance(node, nodes.Name) else None
