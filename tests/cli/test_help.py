"""Every command and every argument explains itself in --help."""

import argparse
import shlex

import pytest

from graphsdk.cli.main import build_parser, parse


def subcommands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command
                yield from subcommands(command)


COMMANDS = {command.prog: command for command in subcommands(build_parser())}


def arguments_of(parser):
    return [action for action in parser._actions if not isinstance(action, argparse._SubParsersAction)]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_argument_has_help(name):
    for action in arguments_of(COMMANDS[name]):
        assert len((action.help or "").split()) >= 4, f"{name}: explain {action.dest}"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_optional_value_states_its_default(name):
    parser = COMMANDS[name]
    required_groups = [group for group in parser._mutually_exclusive_groups if group.required]
    for action in arguments_of(parser):
        is_required = action.required or any(action in group._group_actions for group in required_groups)
        if action.option_strings and action.nargs != 0 and not is_required:
            assert "default" in action.help or "has no effect" in action.help, f"{name}: {action.dest}'s default"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_a_description_and_examples_that_parse(name):
    parser = COMMANDS[name]
    assert parser.description[0].isupper() and parser.description.endswith(".")
    examples = [line.strip() for line in parser.format_help().splitlines() if line.startswith(f"  {name}")]
    assert examples
    for example in examples:
        command_line = example.partition(" > ")[0]
        assert callable(parse(shlex.split(command_line)[1:]).command)
