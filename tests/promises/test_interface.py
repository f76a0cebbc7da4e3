"""What users' programs may rely on. `interface.txt` lists what a released manual shows, and all of it must still work.

A new name, option or key needs no line there until it has been released.
"""

import argparse
import inspect
import re
from functools import reduce
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

import hf_jepa
from hf_jepa import Recipe, UsageError, embed, train
from hf_jepa.cli.parser import build_parser
from hf_jepa.objectives import OBJECTIVES


def pinned(section):
    text = Path(__file__).with_name("interface.txt").read_text()
    return text.partition(f"[{section}]\n")[2].partition("\n\n")[0].splitlines()


def words_of(line):
    subject, _, words = line.partition(":")
    return subject, set(words.split())


def takes(function, arguments):
    """Whether a call with these arguments, or those before `*` by position, means what it did."""
    by_position, _, by_name = (re.findall(r"\w+", part) for part in arguments.partition("*"))
    signature = inspect.signature(function)
    parameters = [each for name, each in signature.parameters.items() if name != "self"]
    try:
        signature.replace(parameters=parameters).bind(*by_position, **dict.fromkeys(by_name))
    except TypeError:
        return False
    names = [each.name for each in parameters]
    return names[: len(by_position)] == by_position and set(by_name) <= set(names)


def test_python_names_keep_their_arguments_and_attributes():
    for line in pinned("python"):
        name, _, arguments = line.partition(":")[0].partition("(")
        assert name.partition(".")[0] in hf_jepa.__all__
        member = reduce(getattr, name.split("."), hf_jepa)
        assert not arguments or takes(member, arguments), line
        attributes = {*dir(member), *getattr(member, "__annotations__", ())}
        assert words_of(line)[1] <= attributes, line


def test_an_argument_may_be_added_but_not_moved_dropped_or_required():
    assert takes(lambda model, out=None, *, top=1, more=2: None, "model, out, *, top)")
    assert not takes(lambda out, model, *, top=1: None, "model, out, *, top)")
    assert not takes(lambda model, out, **options: None, "model, out, *, top)")
    assert not takes(lambda model, out, *, top, more: None, "model, out, *, top)")


def test_commands_keep_their_flags():
    [commands] = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, flags in map(words_of, pinned("commands")):
        taken = set()
        for action in commands.choices[command]._actions:
            taken.update(action.option_strings)
            taken.update(f"{flag}={choice}" for flag in action.option_strings for choice in action.choices or ())
        assert not flags - taken, command


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [word for inner in get_args(annotation) for word in choices(inner)]


def test_recipes_keep_their_keys():
    """Each is a flag of `hf-jepa train` too."""
    sections = {"run": Recipe} | {name: Recipe.model_fields[name].annotation for name in ("data", "model")} | OBJECTIVES
    for section, keys in map(words_of, pinned("keys")):
        fields = sections[section].model_fields
        values = {f"{key}={choice}" for key, field in fields.items() for choice in choices(field.annotation)}
        assert not keys - fields.keys() - values, section


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_step": 1}, "max_step: no such setting. Did you mean max_steps?"),
        ({"model": {"pach_size": 4}}, "Did you mean model.patch_size?"),
        ({"seed": "x", "data": {"holdout": 2}}, "data.holdout: input should be less than 1"),
        ({"data": "photos/"}, "data: input should be a valid dictionary"),
        ({"data": Recipe().data, "data.holdout": 0.1}, "data.holdout: give it inside data"),
        ({"objective": {"name": "lejepa", "masks": "blocks"}}, "a setting of another objective"),
    ],
)
def test_a_mistake_in_python_gets_the_command_lines_message(settings, message):
    with pytest.raises(UsageError) as raised:
        Recipe(**settings)
    assert message in str(raised.value)


def test_keys_are_nested_or_dotted():
    assert Recipe(**{"model.size": "tiny"}) == Recipe(model={"size": "tiny"}) != Recipe()
    with pytest.raises(UsageError, match="takes a Recipe"):
        train({"max_steps": 1})


def test_functions_take_only_the_keys_of_their_commands():
    with pytest.raises(UsageError, match="no option knn_bank_size"):
        embed("out", "photos", knn_bank_size=3)
