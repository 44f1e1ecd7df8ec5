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
        parameters = list(inspect.signature(function).parameters.values())
        self._positional_count = _count_leading_ports(parameters, ports)
        names = [_name_with_stars(parameter) for parameter in parameters[self._positional_count :]]
        offered = [*ports, *attributes, *extras, "inputs", "attrs"]
        for name in names:
            if name not in offered:
                raise DeclarationError(
                    f"{description} has the parameter {name!r}{suggestion(name, offered)}; "
                    f"it can ask for {', '.join(offered)}"
                )
        self._has_keywords = bool(names)
        self._ports = [(name, ports.index(name)) for name in names if name in ports]
        self._attributes = [name for name in names if name in attributes]
        self._extras = [name for name in names if name in extras]
        self._wants_inputs = "inputs" in names
        self._wants_attrs = "attrs" in names

    def __call__(self, by_port: Sequence[Any], attrs: Mapping[str, Any], **extras: Any) -> Any:
        """Call the function. `by_port` holds one entry for each port."""
        if not self._has_keywords:  # Most type rules take this way, and one runs for every node that is made.
            return self.function(*by_port[: self._positional_count])
        arguments = {name: attrs[name] for name in self._attributes}
        for name, index in self._ports:
            arguments[name] = by_port[index]
        for name in self._extras:
            arguments[name] = extras[name]
        if self._wants_inputs:
            arguments["inputs"] = dict(zip(self._port_names, by_port, strict=True))
        if self._wants_attrs:
            arguments["attrs"] = attrs
        return self.function(*by_port[: self._positional_count], **arguments)


def _count_leading_ports(parameters: Sequence[inspect.Parameter], ports: Sequence[str]) -> int:
    """Count the first parameters that get the first ports in order, and so can be passed by position."""
    count = 0
    for parameter, port in zip(parameters, ports, strict=False):
        is_that_port = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name == port
        if not is_that_port and parameter.kind is not parameter.POSITIONAL_ONLY:
            break
        count += 1
    return count


def _name_with_stars(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return f"*{parameter.name}"
    return f"**{parameter.name}" if parameter.kind is parameter.VAR_KEYWORD else parameter.name
