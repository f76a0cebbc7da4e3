"""`hf-jepa eval`: fits probes on an encoder's features, an untrained encoder's, raw pixels and other models'."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..common.settings import listed
from ..data.settings import OFF, DataSettings
from ..data.sources.source import Source, Split
from ..data.table import SampleTable
from ..evaluation.advice import predict_command, recommendation
from ..evaluation.baselines import Baseline, find_baselines
from ..evaluation.comparison import Comparison, Standing
from ..evaluation.evaluator import Results, Subject
from ..evaluation.features.pixels import pixel_baseline, view_side
from ..evaluation.features.stored_features import StoredFeatures
from ..evaluation.features.stored_samples import are_stored
from ..evaluation.probes import DEFAULT_PROBES, PROBES
from ..evaluation.probes.evaluator import Probes
from ..evaluation.probes.probe import Probe, probes_named
from ..evaluation.report.tables import score_table, segmentation_table
from ..evaluation.text.evaluator import TextScores
from ..evaluation.text.prompts import checked_prompts
from ..evaluation.text.table import text_table
from ..evaluation.text.tasks import Candidates, check_pairs
from ..hub.files import OBJECTIVE_KEY
from ..hub.lineage import Lineage
from ..objectives import OBJECTIVES
from ..pretrained.encoder import Encoder
from ..pretrained.saved_model import SavedModel
from ..pretrained.text_tower import load_tokenizer
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from ..recipe.yaml_file import RECIPE_FILE, read_recipe_file
from .doubtful_labels import write_doubts
from .evaluate_masks import masked_splits, score_masks
from .frozen_model import FeatureOptions, FrozenModel
from .labelled_data import check_cross_validation, check_labels, first_images, open_labelled_sources, train_and_test
from .options import EVAL_FLAGS, POOLINGS, PREDICT_FLAGS, SEGMENT
from .shared import features_folder


def evaluate(
    model: Place,
    train: Any = None,
    test: Any = None,
    *,
    probes: Sequence[str] = DEFAULT_PROBES,
    shots: Sequence[str | int] | str | int = (),
    prompts: Sequence[str] | str = (),
    pooling: str = "auto",
    image_size: int | None = None,
    clips: int | None = None,
    crops: int = 1,
    num_frames: int | None = None,
    time_pooling: str | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    bf16: bool | None = None,
    baselines: Sequence[Place] | Place | None = None,
    json: Place | None = None,
    out: Place | None = None,
    **data_options: Any,
) -> dict[str, Any]:
    """Measure an encoder's accuracy with probes, and compare it with an untrained encoder and with raw pixels.

    Returns each probe's accuracy as a fraction, with `baselines.{untrained,pixels}`, `intervals`, `protocols` and,
    given `shots`, `low_shot`. With several processes, only the main one gets the scores. `json` is a file for them.

    For tags the scores are mean average precisions, and for numbers R², with mean absolute errors under names such as
    `knn_mae`; `metric` says which. The probe "segment", which is the default for images that have masks and no labels,
    returns `segment.miou` and `segment.iou`.

    `test` defaults to the test or validation split of `train`, or if it has none and few labels, to cross-validation.
    `comparisons` has a paired test against each baseline. `shots` are like "1%", or 5 for five samples per class.
    `out` is a CSV file for each labelled sample's held-out prediction, from the most doubtful label down. `train` and
    `test` may be files that `embed` wrote with the same model, which are scored without baselines.

    A video is read as by `embed`. Unless `time_pooling` is given, the training labels choose one for each model.

    `baselines` are other encoders, which are scored under `baselines.models` together with the model's parent.
    By default only an adapted model's parent is, and with an empty list none. `recommendation` says which to use.

    With no `train`, a dual encoder is evaluated on `test` by retrieval (`map`, `ndcg`, recall) and by `zero_shot`
    classification, for which `prompts` are templates with {} for the class name.
    """
    if not probes or not set(probes) <= {*PROBES, SEGMENT}:
        raise UsageError(f"probes must be a list of some of {', '.join(PROBES)} and {SEGMENT}, not {probes!r}.")
    if pooling not in set(POOLINGS) - {"dense"}:
        raise UsageError(f"pooling must be auto, mean, last4, cls, pooler or aligned, not {pooling!r}.")
    amounts = {str(shot): _amount(str(shot)) for shot in ([shots] if isinstance(shots, str | int) else shots)}
    outputs = Outputs()
    json_path = None if json is None else outputs.add_scores(json)
    path = None if out is None else outputs.add_file(out, "--out", [".csv"])
    views = VideoViews(clips, crops, num_frames, time_pooling)
    options = FeatureOptions(pooling, image_size, batch_size, num_workers, bf16, views)
    frozen = FrozenModel.for_data(
        model, [train, test], outputs, data_options, EVAL_FLAGS, options, has_text=train is None
    )
    saved, settings, asked_pooling = frozen.saved, frozen.settings, None if pooling == "auto" else pooling
    if settings.changed(["holdout_seed"]) and not settings.holdout:
        raise UsageError("data.holdout_seed has no effect without data.holdout.")
    if not frozen.feature_files:  # A dual encoder is probed before its projection.
        frozen.pooling = saved.pooling(pooling)
    if path and (train is None or list(probes) == [SEGMENT]):
        raise UsageError("--out lists the labels that a probe doubts, so it needs labelled samples as --train.")
    if train is None and baselines:
        raise UsageError("baselines are compared by probes, so they need --train.")
    if train is None:
        saved.check_aligns_text("Probes need --train. Scoring without it needs")
        if test is None or amounts or tuple(probes) != DEFAULT_PROBES:
            raise UsageError("Give --test alone for retrieval and zero-shot scores, or --train for probes and shots.")
        if asked_pooling not in (None, "aligned") or time_pooling:
            raise UsageError("Retrieval and zero-shot scores take the pooling `aligned`. Leave any pooling out.")
        results = _score_text(frozen, test, checked_prompts(listed(prompts)), outputs)
    elif prompts:
        raise UsageError("prompts are for zero-shot scores, which need no --train. Give --test alone.")
    else:
        places = [train] if test is None else [train, test]
        results = _score_labels_and_masks(frozen, places, probes, amounts, asked_pooling, baselines, outputs, path)
    if "recommendation" in results:
        results["recommendation"]["command"] = predict_command(results, saved.name, _flags_for_predict(data_options))
    if json_path:
        outputs.write_json(json_path, results)
    return results if PartialState().is_main_process else {}


def _score_text(frozen: FrozenModel, test: Any, prompts: list[str], outputs: Outputs) -> dict[str, Any]:
    images, candidates = _captioned_split(test, frozen.settings, outputs)
    extract = replace(frozen.extractor, subjects=_subjects(frozen.encoder), pooling="aligned")
    scores = TextScores.for_split(images, candidates, extract, load_tokenizer(frozen.saved.name), prompts)
    results = Results([scores], {subject.name: scores.measure(subject) for subject in extract.subjects})
    return results.to_json() | {"image_size": frozen.encoder.image_size}


def _score_labels_and_masks(
    frozen: FrozenModel,
    places: list[Any],
    probes: Sequence[str],
    amounts: dict[str, float],
    asked_pooling: str | None,
    baselines: Sequence[Place] | Place | None,
    outputs: Outputs,
    doubts_path: Path | None,
) -> dict[str, Any]:
    """`places` are the training data and any test data."""
    settings, saved = frozen.settings, frozen.saved
    needs_labels = any(probe in PROBES for probe in probes)
    settings.label_column = settings.label_column if needs_labels else OFF
    sources = open_labelled_sources(places, settings, outputs, needs_labels, uses_masks=SEGMENT in probes)
    splits = train_and_test(sources, settings)
    if has_features := any(map(are_stored, splits)):
        _check_features(frozen, splits, probes, baselines)
    others = [] if has_features else baselines_of(saved, baselines, settings)
    first = first_images(splits[0])
    if tuple(probes) == DEFAULT_PROBES and len(first.class_names()) < 2 and first.has("mask"):
        probes = [SEGMENT]
    chosen = probes_named((probe for probe in probes if probe in PROBES), label_type=settings.label_type)
    if (amounts or asked_pooling or doubts_path) and not chosen:
        raise UsageError("shots, pooling and out are for the probes on labels, and not for the segment probe.")
    if settings.ignore_index and SEGMENT not in probes:
        raise UsageError(f"data.ignore_index is for masks. Add {SEGMENT} to --probes, or leave it out.")
    if chosen:
        _check_probes(chosen, splits, sources[0], amounts, settings)
    if SEGMENT in probes and settings.is_video:
        raise UsageError("The segment probe is for images, and these are videos.")
    masked = masked_splits(splits, sources) if SEGMENT in probes else None

    chooses_in_time = settings.is_video and frozen.pooling != "aligned" and not frozen.video_views.time_pooling
    if chooses_in_time:  # The other time poolings can be had from this one.
        frozen.pool_by(frozen.pooling, "both")
    encoder, results, low_shot = frozen.encoder, Results([], {}), dict[str, Any]()
    with features_folder() as scratch:
        if chosen:
            subjects, models = [Subject.of(encoder)], list[Baseline]()
            if not has_features:
                subjects, models = _compared(frozen, splits[0], asked_pooling, others)
            extract = replace(
                frozen.extractor, subjects=[*subjects, *(each for model in models for each in model.encoders)]
            )
            if stored := StoredFeatures.of(splits, extract, subjects[-1], scratch):
                views = encoder.describe() if isinstance(encoder, VideoEncoder) else ""
                stored = replace(stored, pooling="" if models else extract.pooling, views=views)
                evaluator = Probes(stored, chosen, chooses_in_time=chooses_in_time)
                for warning in evaluator.warnings:
                    say(f"Warning: {warning}")
                measured, low_shot, features = evaluator.measure_all(subjects, models, amounts)
                results.add(evaluator, measured)
                if doubts_path:
                    write_doubts(outputs, doubts_path, stored, features)
    if not PartialState().is_main_process:
        return {}
    if masked:
        results.add(*score_masks(frozen, *masked, others))

    reported = results.to_json()
    if chosen:
        reported.setdefault("image_size", encoder.image_size)
    if low_shot:
        reported["low_shot"] = low_shot
    if chosen and others:
        reported["recommendation"] = recommendation(reported)
    return reported


def _check_features(
    frozen: FrozenModel, splits: list[Split], probes: Sequence[str], baselines: Sequence[Place] | Place | None
) -> None:
    if not all(map(are_stored, splits)):
        raise UsageError("Give both --train and --test as features, or neither, so that copies can be found.")
    if baselines or not set(probes) <= set(DEFAULT_PROBES):
        raise UsageError(
            f"Baselines need the pictures themselves, as do probes other than {' and '.join(DEFAULT_PROBES)}."
        )
    frozen.check_feature_files()
    say("Note: these are features, so no baseline is scored. To compare with any, give the pictures.")


def _flags_for_predict(data_options: dict[str, Any]) -> list[str]:
    """The flags that read the images and labels as they were read here."""
    words = []
    for key, value in data_options.items():
        if f"data.{key}" in PREDICT_FLAGS and key != "split" and value is not None:
            words += [f"--data.{key}", *map(str, listed(value))]
    return words


def _check_probes(
    probes: dict[str, Probe], splits: list[Split], source: Source, amounts: dict[str, float], settings: DataSettings
) -> None:
    check_labels(splits, settings)
    if len(splits) == 1:
        check_cross_validation(splits[0], source)
        if amounts:
            raise UsageError("shots need test images. Give --test, or --data.holdout 0.2.")
    if not settings.has_classes and max(amounts.values(), default=0) >= 1:
        raise UsageError("Tags and numbers have no classes to count samples of. Give shots as shares, such as 10%.")
    for name, probe in probes.items():
        if not probe.is_pooled and not all(isinstance(split, SampleTable) for split in splits):
            raise UsageError(f"The {name} probe reads images out of order, so it cannot take a stream.")


def _compared(
    frozen: FrozenModel, train: Split, asked_pooling: str | None, others: list[Baseline]
) -> tuple[list[Subject], list[Baseline]]:
    """The subjects that are scored as they are, with raw pixels last, and the models that are scored at their best."""
    encoder = frozen.encoder
    time_pooling, side = frozen.video_views.time_pooling, view_side(first_images(train), encoder.prepare.reader)
    subjects = [*_subjects(encoder), pixel_baseline(side, time_pooling or "both")]
    if not others:
        return subjects, []
    views = encoder.views if isinstance(encoder, VideoEncoder) else VideoViews()
    models = [
        other.loaded(encoder.prepare.reader.settings, encoder.image_size, frozen.device, views, frozen.bf16)
        for other in others
    ]
    smallest = min(each.image_size for model in models for each in model.encoders.values())
    ours = Baseline.of(frozen.saved, encoder, asked_pooling, time_pooling, 0 if frozen.image_size else smallest)
    return subjects[1:], [ours, *models]


def _subjects(encoder: Encoder) -> list[Subject]:
    return [Subject.of(encoder), Subject.of(encoder.untrained(), "untrained")]


def report_scores(results: dict[str, Any]) -> None:
    if not PartialState().is_main_process:
        return
    if "text_protocols" in results:
        say(f"\n{text_table(results)}")
    elif "protocols" in results:
        _say_probes(results)
    if SEGMENT in results:
        say(f"\n{segmentation_table(results)}")
    if "comparisons" in results:
        _say_comparisons(results)
    if "recommendation" in results:
        say(f"\nTo label new images with the best model as it was scored:\n  {results['recommendation']['command']}")
        say(f"\n{results['recommendation']['text']}")


def _say_probes(results: dict[str, Any]) -> None:
    for name, scores in {"all": results, **results.get("low_shot", {})}.items():
        share = "" if name == "all" else f" (up to {name} of each class)"
        sizes = f"{results['test_images']:,} test samples; fitted to {scores['train_images']:,}{share}"
        if results["is_cross_validated"]:
            sizes = f"{results['test_images']:,} samples, each scored against the others"
        if results["repeated_test_images"]:
            sizes += f"; {results['repeated_test_images']:,} had copies among the training samples"
        if results["test_groups"] < results["test_images"]:
            sizes += f"; {results['test_groups']:,} groups of copies, frames or spans"
        say(f"\n{sizes}; 95% intervals")
        say(score_table(scores))
    say("\n" + "\n".join(f"{probe}: {protocol}" for probe, protocol in results["protocols"].items()))


def _say_comparisons(results: dict[str, Any]) -> None:
    titles = {"untrained": "the untrained encoder", "pixels": "raw pixels"}
    say("\nBy a paired test on the same samples:")
    for name in results["comparisons"]["untrained"]:
        tests = {titles[baseline]: own[name] for baseline, own in results["comparisons"].items() if baseline in titles}
        tests |= {model: own[name] for model, own in results["comparisons"].get("models", {}).items()}
        words = [
            f"{Comparison(Standing(test['standing']), test['p_value']).against(title)} (p = {test['p_value']:.2g})"
            for title, test in tests.items()
        ]
        say(f"  {name}: {'; '.join(words)}")


def _amount(shot: str) -> float:
    """Parse one of `shots` into a number of samples per class, or a fraction (below 1) of each class."""
    if re.fullmatch(r"[1-9]\d*", shot):
        return int(shot)
    if re.fullmatch(r"\d{1,2}(\.\d+)?%", shot) and float(shot[:-1]) > 0:
        return float(shot[:-1]) / 100
    raise UsageError(f"shots: give a share such as 10%, or a number for each class such as 5, not {shot!r}.")


def _captioned_split(test: Any, settings: DataSettings, outputs: Outputs) -> tuple[SampleTable, Candidates]:
    if settings.holdout or settings.streaming:
        raise UsageError("Retrieval compares all of --test with itself, so it takes no data.holdout and no stream.")
    [source] = open_labelled_sources([test], settings, outputs, needs_labels=False, has_train=False)
    named = settings.eval_split or settings.split
    images = source.split(*([named] if named else ["test", "validation", "train"]))
    if not isinstance(images, SampleTable):
        raise UsageError("Retrieval cannot take a stream. Download the data first.")
    if not images.has_captions and not (images.labels and len(images.labels.names) > 1):
        raise UsageError(f"{source.location} has neither captions nor labels. Give a table with a `text` column.")
    candidates = Candidates.open(images, settings)
    if not images.is_costly_to_describe:
        captions = {text for item in images.items() for text in item.captions}
        check_pairs(len(images), len(candidates.sentences or captions))
    return images, candidates


def baselines_of(model: SavedModel, asked: Sequence[Place] | Place | None, data: DataSettings) -> list[Baseline]:
    """Find the baselines that were `asked` for, with the parent. If none were, only an adapted model's parent."""
    names = [os.fspath(name) for name in ([asked] if isinstance(asked, str | os.PathLike) else asked or ())]
    objective = OBJECTIVES.get(model.config.get(OBJECTIVE_KEY, ""))
    wants_parent = bool(names) or (asked is None and objective is not None and objective.fits_to_parent)
    parent = _parent_name(model) if wants_parent and model.kind.is_our_export(model.config) else None
    try:
        find_baselines([], parent, None, data)
    except UsageError as error:
        say(f"Warning: the parent is not scored. {error}")
        parent = None
    return find_baselines(names, parent, None, data)


def _parent_name(model: SavedModel) -> str | None:
    """The `model.init_from` of the run that wrote the model or its `best/`, or else the base model in its card."""
    folder = model.download()
    for place in (folder, folder.resolve().parent) if folder.name == "best" else (folder,):
        if (recipe := place / RECIPE_FILE).is_file():
            return read_recipe_file(recipe).get("model.init_from")
    return Lineage.read(Path(folder), "", None).hub_id
