"""`hf-jepa predict`: a label for each sample, from a classifier or from a frozen encoder and a few labels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from ..common.console import say
from ..common.errors import UsageError
from ..common.fast_linear import use_fast_linears
from ..common.outputs import Outputs, Place
from ..common.precision import Precision
from ..data.settings import OFF
from ..data.sources.source import Source, Split
from ..data.table import SampleTable
from ..data.targets import Targets
from ..evaluation.baselines import Baseline, chosen_variant
from ..evaluation.evaluator import Subject
from ..evaluation.features.labelled_features import FOLDS, LabelledFeatures
from ..evaluation.features.pixels import pixel_baseline, view_side
from ..evaluation.features.probe_split import ProbeSplit
from ..evaluation.features.stored_features import StoredFeatures
from ..evaluation.features.stored_samples import are_stored
from ..evaluation.metrics import ERROR, METRICS, interval_of, metric_of, recalls, reported
from ..evaluation.probes import DEFAULT_PROBES
from ..evaluation.probes.evaluator import Probes
from ..evaluation.probes.linear import LinearFit, fit_linear
from ..evaluation.probes.probe import probes_named
from ..evaluation.report.tables import recall_lines
from ..hub.files import WINDOW_KEY
from ..hub.privacy import without_local_names
from ..hub.usage import POOLING_WORDS, TIME_POOLING_WORDS
from ..models.time_pooling import by_frame
from ..pretrained.heads import targets_of
from ..pretrained.saved_head import SavedHead
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from .answers import decide, label_cell
from .frozen_model import FeatureOptions, FrozenModel, splits_to_embed
from .labelled_data import check_labels, check_namesakes, first_images, open_labelled_sources
from .options import PREDICT_FLAGS
from .saved_classifier import NewClassifier
from .saved_video_classifier import NewVideoClassifier
from .shared import features_folder, open_source, sample_name
from .windows import check_window_step, usual_seconds


@dataclass(frozen=True)
class Predictions:
    """The result of `predict`. A label is a class, a list of tags or a number."""

    ids: list[str | int]
    labels: list[Any]
    confidences: np.ndarray | None  # the chance that a label is right, or that all its tags are; None for numbers
    expected: dict[str, Any]  # with `train`, the cross-validated score: its `metric`, the value and its `interval`
    spans: np.ndarray | None = None  # with `window_step`, (rows, 2): the seconds at which each window starts and ends


class Head(NamedTuple):
    """What turns the extracted features into predictions."""

    targets: Targets
    outputs: Callable[[Tensor], Tensor]
    expected: dict[str, Any]
    seconds: float | None  # the usual length of the clips that it was fitted to, if known


def predict(
    model: Place,
    data: Any,
    out: Place | None = None,
    *,
    train: Any = None,
    save: Place | None = None,
    json: Place | None = None,
    pooling: str | None = None,
    image_size: int | None = None,
    num_frames: int | None = None,
    time_pooling: str | None = None,
    window_step: float | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    bf16: bool | None = None,
    **data_options: Any,
) -> Predictions:
    """Predict a label for each sample of `data`. `out` is a CSV file to write, and `json` one for the score.

    With `train`, a linear model is fitted to the labels there, on the features of any frozen encoder, and `save` is a
    folder in which to keep the two as a transformers classifier. Without `train`, `model` must be a classifier.
    With `window_step`, a video gets a label every so many seconds, for a window as long as the labelled clips.

    `data` and `train` may be files that `embed` wrote with the same model.
    """
    if pooling == "dense":
        raise UsageError("A prediction needs one vector for each sample, so it cannot take the pooling `dense`.")
    outputs = Outputs()
    path = None if out is None else outputs.add_file(out, "--out", [".csv"])
    folder = None if save is None else outputs.add_folder(save, "--save")
    json_path = None if json is None else outputs.add_scores(json)
    views = VideoViews(num_frames=num_frames, time_pooling=time_pooling)
    options = FeatureOptions(pooling, image_size, batch_size, num_workers, bf16, views)
    frozen = FrozenModel.for_data(model, [data, train], outputs, data_options, PREDICT_FLAGS, options)
    settings = frozen.settings
    if train is None:
        _check_classifier(frozen, save, pooling)
    elif folder and not frozen.saved.kind.can_be_parent:
        raise UsageError(f"--save needs a model that a run can start from, and {frozen.saved.name} is none.")
    unlabelled = settings.model_copy(update={"label_column": OFF})
    source = open_source(data, unlabelled, outputs, takes_features=True)
    splits = splits_to_embed(source, settings)
    settings.expect(unlabelled.media, "this command")
    check_window_step(window_step, settings)
    if train is None:
        head = Head(_use_classifier(frozen), torch.clone, {}, frozen.saved.config.get(WINDOW_KEY))
    else:
        labelled = _labelled_split(train, source, frozen, outputs)
        frozen.check_feature_files()
        check_namesakes(labelled, source, frozen)
        head = _fit_and_save(labelled, frozen, outputs, folder, pooling in (None, "auto") and not frozen.feature_files)
    if window_step:
        splits = frozen.in_windows(splits, window_step, head.seconds)
    else:
        frozen.say_how_videos_are_read()
    has_windows = any(are_stored(table) and table.has("span") for table in source.tables)
    predictions = _predictions(frozen, splits, head, are_windows=bool(window_step) or has_windows)
    if path:
        _write(outputs, path, predictions)
    if json_path:
        outputs.write_json(json_path, head.expected)
    return predictions


def _predictions(frozen: FrozenModel, splits: dict[str, Split], head: Head, are_windows: bool) -> Predictions:
    ids, labels, confidences, spans = list[str | int](), list[Any](), list[float](), list[tuple[float, float]]()
    for columns, features in frozen.batches(splits, are_windows=are_windows):
        if are_windows:
            spans += zip(columns.pop("start"), columns.pop("end"), strict=True)
        ids += (sample_name(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
        own_labels, own_confidences = decide(head.outputs(torch.from_numpy(features).double()), head.targets)
        labels += own_labels
        confidences += own_confidences
    known = np.array(confidences) if confidences else None
    return Predictions(ids, labels, known, head.expected, np.array(spans) if spans else None)


def _check_classifier(frozen: FrozenModel, save: Place | None, pooling: str | None) -> None:
    saved = frozen.saved
    if frozen.feature_files:
        raise UsageError("A classifier needs the pictures themselves. With features, give labelled samples as --train.")
    if not saved.kind.is_classifier(saved.config):
        if head := SavedHead.find(saved):
            raise UsageError(
                f"{saved.name} is for `hf-jepa {head.command}`. To use its encoder, give labels as --train."
            )
        raise UsageError(f"{saved.name} is no classifier. Give labelled samples to learn from as --train.")
    if save is not None or pooling not in (None, "auto") or frozen.video_views.time_pooling:
        raise UsageError("--save, --pooling and --time_pooling are for a model that is fitted to --train.")
    if unused := frozen.settings.changed(("label_column", "label_type", "group_column")):
        raise UsageError(f"data.{unused[0]} is for the labels in --train. Leave it out.")


def _use_classifier(frozen: FrozenModel) -> Targets:
    """Make `frozen` extract the logits of its classifier."""
    encoder, classifier = frozen.saved.load_whole(frozen.image_size, frozen.settings, frozen.video_views)
    if frozen.device.type == "cpu":
        use_fast_linears(classifier)
    encoder = replace(encoder, precision=Precision.of(classifier.to(frozen.device), frozen.bf16))

    def of_images(pixel_values: Tensor) -> Tensor:
        return classifier(pixel_values, **encoder.backbone.options(pixel_values, "mean")).logits

    def of_clips(clips: Tensor) -> Tensor:
        return classifier(clips).logits if frozen.saved.takes_only_videos else by_frame(of_images, clips).mean(dim=1)

    def logits(inputs: Tensor, pooling: str) -> Tensor:
        if isinstance(encoder, VideoEncoder):
            return encoder.averaged(inputs, lambda clips: encoder.run(of_clips, clips, "logits"))
        return encoder.run(of_images, inputs, "logits")

    frozen.encoder = encoder
    frozen.extractor = frozen.extractor_of(Subject("encoder", logits, prepare=encoder.prepare), encoder)
    return targets_of(classifier.config)


def _labelled_split(train: Any, data: Source, frozen: FrozenModel, outputs: Outputs) -> Split:
    [source] = open_labelled_sources([train], frozen.settings, outputs, known=data)
    check_labels([split := source.split("train")], frozen.settings)
    if others := [name for name, each in source.splits.items() if each is not split]:
        say(f"Note: only the training split of {source.location} is fitted to, and not {' or '.join(others)}.")
    if isinstance(split, SampleTable) and len(rows := split.labelled_rows()) < len(split):
        say(f"{len(rows):,} of the {len(split):,} samples in {source.location} have a label.")
        return split.take(rows)
    return split


def _fit_and_save(
    labelled: Split, frozen: FrozenModel, outputs: Outputs, folder: Path | None, may_change_pooling: bool
) -> Head:
    is_video = frozen.settings.is_video
    seconds = usual_seconds(first_images(labelled), frozen.settings) if is_video else 0.0
    classifier: NewClassifier | NewVideoClassifier | None = None
    if folder and is_video:
        classifier = NewVideoClassifier(outputs, folder, frozen, seconds)
    elif folder:
        classifier = NewClassifier(outputs, folder, frozen, may_change_pooling)
    if classifier:
        classifier.match()
    targets, layer, expected = _fit(labelled, frozen, may_choose=may_change_pooling and (is_video or not folder))
    if classifier and PartialState().is_main_process:
        classifier.write(targets, layer, " ".join(_in_words(without_local_names(expected))))
    if is_video:
        frozen.read_like_clips_of(seconds)
    return Head(targets, layer, expected, seconds)


def _fit(labelled: Split, frozen: FrozenModel, may_choose: bool) -> tuple[Targets, nn.Linear, dict[str, Any]]:
    """Fit the linear probe, and say what to expect of it. The labels choose the pooling if it `may_choose`."""
    pixels = pixel_baseline(view_side(first_images(labelled), frozen.extractor.reader))
    time_pooling = frozen.video_views.time_pooling
    model = Baseline.of(frozen.saved, frozen.encoder, None, time_pooling)
    if not (may_choose and frozen.pooling in model.poolings):
        model = Baseline.of(frozen.saved, frozen.encoder, frozen.pooling, time_pooling)
    has_choice = len(model.poolings) > 1 or len(model.time_poolings) > 1
    [subject] = model.encoders if has_choice else frozen.extractor.subjects
    fitted = None
    with features_folder() as scratch:
        if stored := StoredFeatures.of([labelled], replace(frozen.extractor, subjects=[subject]), pixels, scratch):
            rows, form = stored.train_and_test(subject)[0], {"pooling": frozen.pooling}
            if has_choice:
                form, rows = _best_form(model, stored, rows)
            fit = fit_linear(rows)
            fitted = stored.split.targets, fit.model.as_layer(), _expected(fit, stored.split) | form
    [(targets, layer, expected)] = broadcast_object_list([fitted])
    if has_choice:
        frozen.pool_by(expected["pooling"], expected.get("time_pooling"))
    say("\n".join(_in_words(expected)))
    return targets, layer, expected


def _best_form(
    model: Baseline, stored: StoredFeatures, rows: LabelledFeatures
) -> tuple[dict[str, str], LabelledFeatures]:
    """Choose among the poolings that lie side by side in `rows`, and return the best with its features."""
    probes = Probes(stored, probes_named(DEFAULT_PROBES, rows.label_type), queries_are_test=False)
    best = chosen_variant(model.score(lambda _: rows.for_choosing(), probes.measure_variant).variants)
    _, (features, _) = model.splits_of(best._replace(center=None), stored.train_and_test)
    form, words = {"pooling": best.pooling}, POOLING_WORDS[best.pooling] if model.poolings[1:] else ""
    if best.time_pooling:
        form["time_pooling"] = best.time_pooling
        words = ", as ".join(filter(None, [words, TIME_POOLING_WORDS[best.time_pooling]]))
    say(f"The features are {words}, which scored best on the labels.")
    return form, features


def _expected(fit: LinearFit, split: ProbeSplit) -> dict[str, Any]:
    """The cross-validated scores, with their warnings."""
    scored, targets = fit.held_out, split.targets
    metric, warnings = METRICS[targets.label_type], split.warnings
    scores = metric.scores(metric.name, fit.predictions, scored.labels, scored.groups, len(scored) == len(split.fitted))
    expected: dict[str, Any] = {"metric": metric.name, **reported(scores, [metric.name])}
    expected |= {"interval": interval_of(scores, metric.name, len(scored)), "chance": metric.chance(scored.labels)}
    expected |= {"train_images": len(split.fitted), "train_groups": split.group_count}
    if expected["interval"][0] <= expected["chance"]:
        warnings.append("The model is not clearly better than guessing. Label more samples, or try another encoder.")
    if targets.label_type == "multiclass":
        names = [targets.names[label] for label in scored.labels]
        expected["recall"] = {"linear": recalls(fit.predictions == scored.labels, names)}
        if rare := sum(count < FOLDS for count in split.groups_by_class()):
            warnings.append(f"{rare:,} classes have fewer than {FOLDS} samples or groups.")
    return expected | {"warnings": warnings}


def _in_words(expected: dict[str, Any]) -> list[str]:
    return [_expectation(expected), *recall_lines(expected), *(f"Warning: {each}" for each in expected["warnings"])]


def _expectation(expected: dict[str, Any]) -> str:
    metric = metric_of(expected)
    score = metric.with_interval(expected[metric.name], expected["interval"])
    error = (
        f", and a mean absolute error of {error:.4g}"
        if (error := expected.get(metric.name + ERROR)) is not None
        else ""
    )
    samples = f"{expected['train_images']:,} labelled samples"
    if expected["train_groups"] < expected["train_images"]:
        samples += f" in {expected['train_groups']:,} groups"
    return (
        f"By cross-validation on {samples}, expect {metric.title} {score}{error}. "
        f"{metric.guess.capitalize()} would get {metric.title} {metric.text(expected['chance'])}."
    )


def _write(outputs: Outputs, path: Path, predictions: Predictions) -> None:
    columns: dict[str, Iterable[Any]] = {"id": predictions.ids}
    if predictions.spans is not None:
        columns["start"], columns["end"] = predictions.spans.round(3).T.tolist()
    if predictions.confidences is None:
        columns["prediction"] = map(label_cell, predictions.labels)
    else:
        columns["label"] = map(label_cell, predictions.labels)
        columns["confidence"] = (f"{each:.4f}" for each in predictions.confidences)
    outputs.write_csv(path, tuple(columns), zip(*columns.values(), strict=True))
