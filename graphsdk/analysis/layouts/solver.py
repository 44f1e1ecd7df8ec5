"""Narrowing down the layouts that each value can have, if the program is right.

Each node has a few options: combinations of layouts of its inputs with which it computes a part of a single-device
value. A layout that no option of some node allows is struck out, and that may rule out options of the nodes around it,
earlier ones too. This is arc consistency. A layout is struck out only once, so the time is linear in the graph.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.ir.layout import Layout

Layouts = frozenset[Layout]


class Option(NamedTuple):
    """One way in which a node can be right."""

    inputs: Mapping[int, Layouts]  # what it allows for each input, by position; one that is left out may be anything
    outputs: Layouts


class Solver:
    """The layouts that are still possible for the values so far.

    Attributes:
        possible: For each value, a set that is never empty.
        narrowed_by: For some values, the later value whose node last ruled out one of their layouts.
        equal: The values that are certainly the same on all ranks. They are never narrowed, because a tensor of ones
            can be a whole for one reader and a part for another.
    """

    def __init__(self) -> None:
        self.possible: dict[JointValue, Layouts] = {}
        self.narrowed_by: dict[JointValue, JointValue] = {}
        self.equal: set[JointValue] = set()
        self._options: dict[JointValue, Sequence[Option]] = {}

    def feasible(self, joint: JointValue, options: Iterable[Option]) -> list[Option]:
        """Return the options for which each input can still have an allowed layout."""
        return [
            option
            for option in options
            if option.outputs
            and all(
                not allowed.isdisjoint(self.possible[operand])
                for index, allowed in option.inputs.items()
                if (operand := joint.inputs[index])
            )
        ]

    def add(self, joint: JointValue, options: Sequence[Option]) -> bool:
        """Add a value with its node's feasible options. If they contradict the rest, change nothing and say so."""
        self.possible[joint] = frozenset().union(*(option.outputs for option in options))
        self._options[joint] = options
        before: dict[JointValue, Layouts] = {}
        causes: dict[JointValue, JointValue] = {}
        pending = [joint]
        while pending:
            current = pending.pop()
            supported = self._supported(current)
            if supported is None:
                self.possible.update(before)
                del self._options[joint]
                return False
            for value, layouts in supported.items():
                if layouts != self.possible[value] and value not in self.equal:
                    before.setdefault(value, self.possible[value])
                    self.possible[value] = layouts
                    if value is not current:
                        causes[value] = current
                    pending += [own for own in (value, *value.readers) if own in self._options]
        self.narrowed_by.update(causes)
        return True

    def _supported(self, joint: JointValue) -> dict[JointValue, Layouts] | None:
        """Return the layouts of a value and its inputs that some option allows, or None if no option is left."""
        own_layouts = self.possible[joint]
        options = [own for own in self.feasible(joint, self._options[joint]) if own.outputs & own_layouts]
        if not options:
            return None
        supported = {joint: own_layouts & frozenset().union(*(option.outputs for option in options))}
        for index in options[0].inputs:
            operand = joint.inputs[index]
            if operand and len(self.possible[operand]) > 1 and all(index in option.inputs for option in options):
                allowed = frozenset().union(*(option.inputs[index] for option in options))
                supported[operand] = supported.get(operand, self.possible[operand]) & allowed
        return supported if all(supported.values()) else None
