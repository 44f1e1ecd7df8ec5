"""A function that an operator declares, such as its type rule or its gradient."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from graphsdk.errors import suggestion


class DeclarationError(TypeError):
    """An operator, a rule or a kernel is declared wrongly. That is a bug in graphsdk, and not a user's mistake."""


class Rule:
    """A function that is called with the arguments that its parameters name.

    A parameter can name a port, an attribute, or one of the `extras` that this kind of rule is offered. `inputs` gets
    all inputs by port name, and `attrs` all attributes. Positional-only parameters get the first ports in order,
    which lets operators whose ports have different names share a rule. Any other name is an error at import.
    """

    def __init__(
        self,
        description: str,
        function: Callable[..., Any],
        ports: Sequence[str],
        attributes: Collection[str],
        extras: Collection[str],
    ) -> None:
        self.function = function
        self._port_names = ports
        parameters = inspect.signature(function).parameters.values()
        self._positional_count = sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters)
        if self._positional_count > len(ports):
            raise DeclarationError(f"{description} takes {self._positional_count} inputs, but there are {len(ports)}")

        names = [str(parameter).partition(":")[0].partition("=")[0] for parameter in parameters]  # with any stars
        names = names[self._positional_count :]
        offered = [*ports, *attributes, *extras, "inputs", "attrs"]
        for name in names:
            if name not in offered:
                raise DeclarationError(
                    f"{description} has the parameter {name!r}{suggestion(name, offered)}; "
                    f"it can ask for {', '.join(offered)}"
                )
        self._ports = [(name, ports.index(name)) for name in names if name in ports]
        self._attributes = [name for name in names if name in attributes]
        self._extras = [name for name in names if name in extras]
        self._wants_inputs = "inputs" in names
        self._wants_attrs = "attrs" in names

    def __call__(self, by_port: Sequence[Any], attrs: Mapping[str, Any], **extras: Any) -> Any:
        """Call the function. `by_port` holds one entry for each port."""
        arguments = {name: by_port[index] for name, index in self._ports}
        for name in self._attributes:
            arguments[name] = attrs[name]
        for name in self._extras:
            arguments[name] = extras[name]
        if self._wants_inputs:
            arguments["inputs"] = dict(zip(self._port_names, by_port, strict=True))
        if self._wants_attrs:
            arguments["attrs"] = attrs
        return self.function(*by_port[: self._positional_count], **arguments)
