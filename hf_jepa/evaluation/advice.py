"""The answer to "is it better than the download?": which model to use, and what to try next."""

import shlex
from typing import Any

from ..hub.usage import POOLING_WORDS, TIME_POOLING_WORDS
from .comparison import Standing
from .metrics import metric_of

FINE_TUNE = "fine-tune it on the labels: hf-jepa train --objective.name classify, with it as --model.init_from"


def recommendation(results: dict[str, Any], is_the_parent: bool = False) -> dict[str, Any]:
    """Compare the model with its best baseline, by the first probe. `model` is None where ours is the one to use.

    `is_the_parent` says that the model is its parent's weights, because nothing better was found.
    """
    probe, models = next(iter(results["protocols"])), results["baselines"]["models"]
    name = max(models, key=lambda each: models[each][probe])
    theirs, standing = models[name], Standing(results["comparisons"]["models"][name][probe]["standing"])
    metric = metric_of(results)
    versus = f"{metric.text(results[probe])} against {metric.text(theirs[probe])}"
    scores = f"{probe.replace('knn', 'kNN')} {metric.title} is {versus}"
    adapt = f"adapt it: hf-jepa train --model.init_from {shlex.quote(name)}, with your --data.train"
    parent = next((each for each in models if models[each]["is_parent"]), None)
    if is_the_parent and parent and (theirs["is_parent"] or theirs[probe] <= results[probe]):
        best = models[parent]
        read = f". They score higher with {describe_method(best['methods'][probe])}"
        read = read if best[probe] > results[probe] else ", read as they scored best"
        text = f"Use this encoder, which holds the weights of `{parent}`{read}. Next, {FINE_TUNE}."
        return {"model": None, "text": text}
    if standing is Standing.ABOVE:
        text = f"Use this encoder: it is above `{name}` at its best ({scores}). Next, train for longer, or {FINE_TUNE}."
        return {"model": None, "text": text}
    use, after = f"`{name}` ({describe_method(theirs['methods'][probe])})", adapt
    if theirs["is_parent"] or theirs.get("is_teacher"):
        after = FINE_TUNE
    if standing is Standing.BELOW and theirs.get("is_teacher") and results["parameters"] < theirs["parameters"]:
        size = f"it has {results['parameters'] / theirs['parameters']:.1%} of the weights of its teacher"
        text = (
            f"Use this encoder if size matters: {size}. `{name}` is more accurate ({scores}). Next, train for longer."
        )
        return {"model": name, "text": text}
    if standing is Standing.BELOW:
        return {"model": name, "text": f"Use {use}: this encoder is below it ({scores}). Next, {after}."}
    if standing is Standing.UNKNOWN:
        is_ours, why = results[probe] > theirs[probe], f"there are too few labels to tell them apart ({scores})"
        after = "label more images"
    else:  # By size and not by the measured time, so that the same scores give the same advice.
        cost = results["parameters"] * results["image_size"] ** 2
        is_ours = (cost, -results[probe]) <= (
            theirs["parameters"] * theirs["methods"][probe]["image_size"] ** 2,
            -theirs[probe],
        )
        why = f"the two are level ({scores}), and it costs no more to run"
    choice = f"this encoder rather than `{name}`" if is_ours else f"{use} rather than this encoder"
    return {"model": None if is_ours else name, "text": f"Use {choice}: {why}. Next, {after}."}


def describe_method(method: dict[str, Any]) -> str:
    centred = ", centred," if method["is_centered"] else ""
    in_time = f", as {TIME_POOLING_WORDS[method['time_pooling']]}" if "time_pooling" in method else ""
    return f"{POOLING_WORDS[method['pooling']]}{centred} at {method['image_size']} px{in_time}"


def method_of(model: dict[str, Any]) -> dict[str, Any]:
    """The form in which a model was scored, which is the same for every probe."""
    return next(iter(model["methods"].values()))


def predict_command(results: dict[str, Any], own_name: str, data_flags: list[str]) -> str:
    """The command that uses the recommended model in the form in which it was scored."""
    name = results["recommendation"]["model"]
    method = method_of(results["baselines"]["models"][name] if name else results)
    form = ["--pooling", method["pooling"], "--image_size", str(method["image_size"])]
    if "time_pooling" in method:
        form += ["--time_pooling", method["time_pooling"]]
    return shlex.join(["hf-jepa", "predict", name or own_name, "DATA", "--train", "LABELLED", *form, *data_flags])
