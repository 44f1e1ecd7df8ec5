"""Keeping shapes as Python ints, so that no card is waited for and torch.compile can follow them."""

import itertools
import math
from collections.abc import Sequence

from graphsdk import ops
from graphsdk.formats.torch.writer.code import Code, grouped, number_text
from graphsdk.formats.torch.writer.names import identifier
from graphsdk.ir import Node, OpTable, TensorType, Value, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS, Elements

# For the operators whose result on sizes need not be a polynomial: the Python that computes one element.
_ON_INTS: OpTable[str] = OpTable("form on Python's ints")
_ON_INTS.register(ops.FloorDiv)("{} // {}")
_ON_INTS.register(ops.FloorMod)("{} % {}")
_ON_INTS.register(ops.Div)("math.trunc({} / {})")
_ON_INTS.register(ops.Maximum)("max({}, {})")
_ON_INTS.register(ops.Minimum)("min({}, {})")


class SizeTracker:
    """Knows the short integer tensors whose elements are polynomials in sizes that a variable holds."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._variables: dict[str, str] = {}  # by the size's name
        self._elements: dict[Value, tuple[Dim, ...]] = {}
        self._numbers = itertools.count()

    def read_input(self, tensor: str, type: TensorType) -> None:
        """Give a variable to each size that an input's type names."""
        for dim, size in enumerate(type.shape or ()):
            if isinstance(size, str) and dims.terms(size) == {(size,): 1} and size not in self._variables:
                self._variables[size] = self._code.let(identifier(size, "size"), f"{tensor}.shape[{dim}]")

    def elements(self, value: Value) -> tuple[Dim, ...] | None:
        """Return the elements of a value, if Python has them."""
        return self._elements.get(value, value.type.ints)

    def follow(self, node: Node, first_input: str) -> bool:
        """Work out the node's elements if that is possible, and return whether it was."""
        rule = node.op.rules.known_values
        if rule is None or not _is_short_list_of_ints(node.type):
            return False
        if node.type.ints is not None:
            return True
        types = [value and value.type._replace(known=self.elements(value)) for value in node.inputs]
        if node.traits.reads_only_shape:
            types = [node.input("x").type.with_shape(self._with_variables(node.input("x").type, first_input))]
        elif not any(isinstance(element, str) for type in types if type for element in type.known or ()):
            return False  # On numbers alone the types have said all, and a result that overflows must wrap around.
        result = self._completed(node, rule(node.op.by_port(types), node.attrs, y=node.type))
        if result is not None:
            self._elements[node.output(0)] = result
        return result is not None

    def text(self, element: Dim) -> str:
        """Return an element as a Python expression."""
        if isinstance(element, int):
            return number_text(element)
        terms = dims.terms(element)
        denominator = math.lcm(*(coefficient.denominator for coefficient in terms.values()))
        total = ""
        for names, coefficient in terms.items():
            factor = int(abs(coefficient) * denominator)
            factors = [str(factor)] * (factor != 1 or not names) + [self._variables[name] for name in names]
            total += f" {'-' if coefficient < 0 else '+'} {' * '.join(factors)}"
        total = total.removeprefix(" + ") if total.startswith(" + ") else "-" + total.removeprefix(" - ")
        if denominator > 1:
            total = f"{grouped(total)} // {denominator}"
        return total if self._code.atom_of(total) else grouped(total)

    def _is_available(self, element: Dim | None) -> bool:
        if isinstance(element, str):
            return all(name in self._variables for names in dims.terms(element) for name in names)
        return element is not None

    def _with_variables(self, type: TensorType, tensor: str) -> dims.Shape | None:
        """Return a tensor's shape, with a new variable for each size that has none."""
        if type.shape is None:
            return None
        return tuple(
            size if self._is_available(dims.to_element(size)) else self._new_size(f"{tensor}.shape[{dim}]")
            for dim, size in enumerate(type.shape)
        )

    def _new_size(self, expression: str) -> str:
        name = f"size#{next(self._numbers)}"  # No user's name holds a #.
        self._variables[name] = self._code.let("size", expression)
        return name

    def _completed(self, node: Node, known: Elements | None) -> tuple[Dim, ...] | None:
        """Return all of the node's elements, with a new variable for each that is no polynomial."""
        count = math.prod(node.type.sizes)
        if known is not None and len(known) == count and all(map(self._is_available, known)):
            return tuple(element for element in known if element is not None)
        operands: list[Sequence[Dim]] = [self.elements(value) or () for value in node.operands]
        if node.op not in _ON_INTS or not all(operands):
            return None
        pairs = ([self.text(elements[index % len(elements)]) for elements in operands] for index in range(count))
        return tuple(self._new_size(_ON_INTS[node.op].format(*pair)) for pair in pairs)


def _is_short_list_of_ints(type: TensorType) -> bool:
    is_short = type.is_static and len(type.sizes) <= 1 and sum(type.sizes) <= MAX_KNOWN_ELEMENTS
    return is_short and type.dtype in dtypes.INDICES
