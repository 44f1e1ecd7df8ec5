"""The inputs of a node, as its rule sees them."""

import dataclasses
import functools

from graphsdk.errors import RuleError
from graphsdk.formats.torch.writer.code import Code, converted, tuple_text
from graphsdk.ir import dims, dtypes
from graphsdk.ir.dtypes import DataType


@dataclasses.dataclass
class Argument:
    """A value of the graph. In an f-string it stands for its tensor.

    Attributes:
        code: Where the statements go that reading the value on the host takes.
        tensor: The expression of the tensor.
        dtype: Its dtype.
        shape: Its shape, as far as that is known.
        numbers: Its elements as Python expressions, if Python has them without reading the tensor.
        constants: Its elements, if they are known now.
    """

    code: Code
    tensor: str
    dtype: DataType
    shape: dims.Shape | None
    numbers: list[str] | None = None
    constants: tuple[float, ...] | None = None

    def __str__(self) -> str:
        return self.tensor

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        if self.shape is None:
            raise RuleError(
                "its form in torch depends on the number of dimensions of an input; "
                "give the graph's inputs shapes, with names for the sizes that vary"
            )
        return len(self.shape)

    @property
    def is_scalar(self) -> bool:
        """Whether it can be written as a Python number."""
        return self.shape == () and self.numbers is not None

    @property
    def scalar_or_tensor(self) -> str:
        return self.numbers[0] if self.numbers and self.is_scalar else self.tensor

    @property
    def ints(self) -> list[int] | None:
        """The elements, if they are known now."""
        return None if self.constants is None else list(map(int, self.constants))

    @functools.cached_property
    def sequence(self) -> str:
        """The elements as a Python sequence."""
        if self.numbers is not None:
            return tuple_text(self.numbers)
        return self.code.let(
            "numbers", f"{self}.tolist()" if len(self.shape or ()) == 1 else f"{self}.flatten().tolist()"
        )

    @property
    def items(self) -> list[str]:
        """Each element as a Python expression."""
        if self.numbers is not None:
            return self.numbers
        count = dims.UNKNOWN if self.shape is None else dims.product(self.shape)
        if not dims.is_static(count):
            raise RuleError(
                "its form in torch depends on the length of a list that only the run tells; Reshape that list"
            )
        return [f"{self.sequence}[{index}]" for index in range(int(count))]

    @property
    def item(self) -> str:
        """The only element, as a Python expression."""
        return self.numbers[0] if self.numbers else f"int({self})"

    @property
    def sizes(self) -> str:
        """The elements as the arguments of a method such as `reshape`."""
        return ", ".join(self.numbers) if self.numbers else self.sequence

    def to(self, dtype: DataType) -> "Argument":
        """Return the value in another dtype."""
        if dtype is self.dtype:
            return self
        tensor = converted(self.tensor, self.dtype, dtype)
        if dtype is dtypes.INT64 and self.dtype in dtypes.SIGNED:  # The numbers stay the same.
            return dataclasses.replace(self, tensor=tensor, dtype=dtype)
        return Argument(self.code, tensor, dtype, self.shape)

    @property
    def widened(self) -> "Argument":
        """The value in fp32 if it has a half type, so that a formula of several steps is rounded only once."""
        return self.to(working_type(self.dtype))


def working_type(dtype: DataType) -> DataType:
    """Return fp32 for a half type, and any other type as it is."""
    return dtypes.FP32 if dtype in dtypes.HALVES else dtype
