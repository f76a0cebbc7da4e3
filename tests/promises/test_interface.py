"""What users' programs may rely on. `interface.txt` may gain lines and options, and must never lose one."""

import argparse
import dataclasses
import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from transformers import PreTrainedConfig

import hf_jepa
from hf_jepa import Objective, Recipe, UsageError, embed, train
from hf_jepa.cli.parser import build_parser
from hf_jepa.models.dual_encoder import DualEncoderOutput
from hf_jepa.models.transformer import EncoderOutput
from hf_jepa.objectives import OBJECTIVES

PINNED = Path(__file__).with_name("interface.txt")
METHODS = {  # as docs/python.md lists them
    "Draws": "uniform normal per_sample per_batch",
    "JepaDualEncoder": "forward embed_pixels embed_text",
    "JepaEncoder": "forward",
    "JepaForImageClassification": "forward",
    "JepaForVideoClassification": "forward",
    "JepaPredictor": "forward",
    "JepaSlotPrior": "generate sample_slots",
    "JepaSlotTokenizer": "encode decode",
    "JepaVideoEncoder": "forward",
    "JepaVideoPredictor": "forward",
    "Objective": "forward batch_builder exports ema_pairs parameter_groups watched_layers after_step describe",
    "ParameterGroup": "__init__",
    "Trainer": "__init__ train",
}


def signature(function):
    """Without annotations, which may become more exact."""
    whole = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for name, each in whole.parameters.items() if name != "self"]
    return str(whole.replace(parameters=plain, return_annotation=whole.empty))


def python_names():
    yield f"Objective: compares_samples={Objective.compares_samples} needs_labels={Objective.needs_labels}"
    yield from (
        f"{each.__name__}: {' '.join(each.__dataclass_fields__)}" for each in (EncoderOutput, DualEncoderOutput)
    )
    for name in hf_jepa.__all__:
        member = getattr(hf_jepa, name)
        yield name + (signature(member) if inspect.isfunction(member) else "")
        yield from (f"{name}.{each}{signature(getattr(member, each))}" for each in METHODS.get(name, "").split())
        if inspect.isclass(member) and issubclass(member, PreTrainedConfig):
            ours = [base for base in member.__mro__ if base.__module__.startswith("hf_jepa")]
            keys = sorted({key for base in ours for key in inspect.get_annotations(base)})
            yield f"{name}: " + " ".join(f"{key}={getattr(member(), key)!r}" for key in keys)
        elif dataclasses.is_dataclass(member) or hasattr(member, "_fields"):
            yield f"{name}: " + " ".join(inspect.get_annotations(member))


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [word for inner in get_args(annotation) for word in choices(inner)]


def recipe_keys():
    """Each is a flag of `hf-jepa train` too."""
    sections = {"": Recipe} | {f"{name}.": Recipe.model_fields[name].annotation for name in ("data", "model")}
    for prefix, section in (sections | {f"{name}: objective.": each for name, each in OBJECTIVES.items()}).items():
        for key, field in sorted(section.model_fields.items()):
            if field.description:
                yield " ".join([prefix + key, *choices(field.annotation)])


def flags():
    [commands] = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    keys = {line.split(": ")[-1].split()[0] for line in recipe_keys()}
    for name, parser in commands.choices.items():
        for action in parser._actions:
            word = action.option_strings[-1] if action.option_strings else action.metavar
            if word != "--help" and not (name == "train" and word[2:] in keys):
                yield " ".join(["hf-jepa", name, word, *(action.choices or ())])


def interface():
    return [*python_names(), *flags(), *recipe_keys()]


def test_the_interface_is_the_pinned_one():
    pinned, now = set(PINNED.read_text().splitlines()), set(interface())
    assert not pinned - now, "Released programs use these. A line may only gain a last option, or a keyword."
    assert not now - pinned, f"These would be promised for good. If they deserve it, add them to {PINNED.name}."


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
