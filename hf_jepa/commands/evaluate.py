"""`hf-jepa eval`: fits probes on an encoder's features, an untrained encoder's, raw pixels and other models'."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..backbones.encoder import Encoder
from ..backbones.saved_model import Place, SavedModel
from ..backbones.text_tower import load_tokenizer
from ..backbones.video_encoder import VideoEncoder, VideoViews
from ..common.console import say
from ..common.errors import UsageError
from ..data.captions import has_captions
from ..data.classes import class_names, labelled_rows
from ..data.holdout import check_grouping, divided, held_out_rows
from ..data.image_set import ImageSet
from ..data.opening import find_split
from ..data.overlap import shared_rows, without_rows
from ..data.prompts import checked_prompts
from ..data.settings import DataSettings
from ..data.sources.source import Split
from ..evaluation.advice import recommendation
from ..evaluation.baselines import cost_of
from ..evaluation.comparison import Comparison, Standing
from ..evaluation.evaluator import Stopwatch, Subject
from ..evaluation.features.extraction import Extractor
from ..evaluation.features.labelled_features import MAX_CROSS_VALIDATED
from ..evaluation.features.pixels import pixel_baseline, view_side
from ..evaluation.features.stored_features import StoredSplit, StoredSplits
from ..evaluation.probes import DEFAULT_PROBES, PROBES
from ..evaluation.probes.evaluator import Probes
from ..evaluation.probes.probe import probes_named
from ..evaluation.report.tables import score_table
from ..evaluation.text.evaluator import TextScores
from ..evaluation.text.table import text_table
from ..evaluation.text.tasks import Candidates, check_pairs
from .baselines import baselines_of
from .options import EVAL_FLAGS, POOLINGS
from .output import write_json, writing_to
from .shared import data_settings, open_source, start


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
    clips: int = 1,
    crops: int = 1,
    num_frames: int | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    baselines: Sequence[Place] | Place | None = None,
    **data_options: Any,
) -> dict[str, Any]:
    """Measure an encoder's accuracy with probes, and compare it with an untrained encoder and with raw pixels.

    Returns each probe's accuracy as a fraction, with `baselines.{untrained,pixels}`, `intervals`, `protocols` and,
    given `shots`, `low_shot`. With several processes, only the main one gets the scores.

    `test` defaults to the test or validation split of `train`, or if it has none and few labels, to cross-validation.
    `comparisons` has a paired test against each baseline. `shots` are like "1%", or 5 for five samples per class.
    Each video is evaluated on `clips` x `crops` views.

    `baselines` are other image encoders, which are scored under `baselines.models` together with the model's parent.
    By default only an adapted model's parent is, and with an empty list none. `recommendation` says which to use.

    With no `train`, a dual encoder is evaluated on `test` by retrieval (`map`, `ndcg`, recall) and by `zero_shot`
    classification, for which `prompts` are templates with {} for the class name.
    """
    if not probes or not set(probes) <= set(PROBES):
        raise UsageError(f"probes must be a list of some of {', '.join(PROBES)}, not {probes!r}.")
    if pooling not in set(POOLINGS) - {"dense"}:
        raise UsageError(f"pooling must be auto, mean, last4, cls, pooler or aligned, not {pooling!r}.")
    amounts = {str(shot): _amount(str(shot)) for shot in ([shots] if isinstance(shots, str | int) else shots)}
    settings = data_settings(data_options, EVAL_FLAGS)
    device, workers = start(batch_size, num_workers)
    video_views = VideoViews(clips, crops, num_frames)
    saved = SavedModel.find(model)
    saved.expect_its_data(settings, video_views)
    pooling = saved.pooling(pooling)
    others = baselines_of(saved, baselines, can_score=train is not None)
    settings.expect_captions(train is None, "a probe")
    if train is None:
        saved.check_aligns_text("Probes need --train. Scoring without it needs")
        if test is None or amounts or tuple(probes) != DEFAULT_PROBES:
            raise UsageError("Give --test alone for retrieval and zero-shot scores, or --train for probes and shots.")
        prompts = checked_prompts([prompts] if isinstance(prompts, str) else prompts)
        images, candidates = _captioned_split(test, settings)
        encoder, tokenizer = saved.load_encoder(settings, device, image_size, video_views), load_tokenizer(saved.name)
        extract = Extractor(
            encoder.prepare.reader, _subjects(encoder), "aligned", batch_size or encoder.batch_size, workers
        )
        results = TextScores.for_split(images, candidates, extract, tokenizer, prompts).compare(extract.subjects)
        return results | {"image_size": encoder.image_size} if PartialState().is_main_process else {}
    if prompts:
        raise UsageError("prompts are for zero-shot scores, which need no --train. Give --test alone.")
    chosen, splits = probes_named(probes), _train_and_test(train, test, settings)
    if amounts and len(splits) == 1:
        raise UsageError("shots need test images. Give --test, or --data.holdout 0.2.")
    for name, probe in chosen.items():
        if not probe.is_pooled and not all(isinstance(split, ImageSet) for split in splits):
            raise UsageError(f"The {name} probe reads images out of order, so it cannot take a stream.")

    encoder = saved.load_encoder(settings, device, image_size, video_views)
    pixels = pixel_baseline(view_side(_first_images(splits[0]), encoder.prepare.reader))
    subjects = [*_subjects(encoder), pixels]
    others = [other.loaded(encoder.prepare.reader.settings, encoder.image_size, device) for other in others]
    every_subject = [*subjects, *(subject for other in others for subject in other.encoders)]
    extract = Extractor(encoder.prepare.reader, every_subject, pooling, batch_size or encoder.batch_size, workers)
    with (
        writing_to(tempfile.gettempdir(), "set TMPDIR to another folder"),
        tempfile.TemporaryDirectory(prefix="hf-jepa-") as scratch,
    ):
        fitted = StoredSplit.extract_from(splits[0], "train", extract, Path(scratch))
        scored = StoredSplit.extract_from(splits[1], "test", extract, Path(scratch)) if splits[1:] else None
        if not PartialState().is_main_process:
            return {}  # Waiting for the probes could exceed the process group's timeout.
        views = encoder.describe() if isinstance(encoder, VideoEncoder) else ""
        evaluator = Probes(StoredSplits(fitted, scored, views), chosen, pixels)
        if evaluator.repeats:
            say(f"Warning: {evaluator.repeats:,} test images are also training images, which flatters the scores.")
        results = evaluator.compare_with(subjects, others)
        if amounts:
            results["low_shot"] = {
                name: evaluator.compare_with_few_labels(subjects, amount, others) for name, amount in amounts.items()
            }
    results["image_size"] = encoder.image_size
    if others:
        results |= cost_of(subjects[0], encoder.backbone.model)
        results["recommendation"] = recommendation(results)
    return results


def _subjects(encoder: Encoder) -> list[Subject]:
    return [replace(Subject.of(encoder), encode=Stopwatch(encoder)), Subject.of(encoder.untrained(), "untrained")]


def report_scores(results: dict[str, Any], path: Path | None) -> None:
    if not PartialState().is_main_process:
        return
    if "text_protocols" in results:
        say(f"\n{text_table(results)}")
    else:
        _say_probes(results)
    _say_comparisons(results)
    if "recommendation" in results:
        say(f"\n{results['recommendation']['text']}")
    if path:
        write_json(path, results)


def _say_probes(results: dict[str, Any]) -> None:
    for name, scores in {"all": results, **results.get("low_shot", {})}.items():
        share = "" if name == "all" else f" (up to {name} of each class)"
        sizes = f"{results['test_images']:,} test samples; fitted to {scores['train_images']:,}{share}"
        if results["is_cross_validated"]:
            sizes = f"{results['test_images']:,} samples, each scored against the others"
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


def _captioned_split(test: Any, settings: DataSettings) -> tuple[ImageSet, Candidates]:
    if settings.holdout or settings.streaming:
        raise UsageError("Retrieval compares all of --test with itself, so it takes no data.holdout and no stream.")
    source = open_source(test, settings, is_test=True)
    named = settings.eval_split or settings.split
    images = find_split(source, *([named] if named else ["test", "validation", "train"]))
    if not isinstance(images, ImageSet):
        raise UsageError("Retrieval cannot take a stream. Download the data first.")
    if not has_captions(images) and not (images.labels and len(images.labels.names) > 1):
        raise UsageError(f"{source.location} has neither captions nor labels. Give a table with a `text` column.")
    candidates = Candidates.open(images, settings)
    if not images.is_costly_to_describe:
        captions = {text for item in images.items() for text in item.captions}
        check_pairs(len(images), len(candidates.sentences or captions))
    return images, candidates


def _train_and_test(train: Any, test: Any, settings: DataSettings) -> list[Split]:
    """Open the training and the test split, or only the first if its few labels are to be cross-validated."""
    check_grouping(settings)
    source = open_source(train, settings)
    fitted = find_split(source, settings.split or "train")
    wanted = [settings.eval_split] if settings.eval_split else ["test", "validation"]
    scored: Split
    if settings.holdout:
        if test is not None or not isinstance(fitted, ImageSet):
            raise UsageError("data.holdout cannot go with a stream or with --test.")
        fitted, scored = divided(fitted, held_out_rows(fitted, settings))
    elif test is None:
        try:
            scored = find_split(source, *wanted, advice="Give --test, or --data.holdout 0.2.")
        except UsageError:
            _class_names(fitted, "training")  # A lack of labels is the first thing to mend.
            if settings.eval_split or not _has_few_labels(fitted):
                raise
            return [fitted]
    else:
        test_source = open_source(test, settings, is_test=True)
        scored = find_split(test_source, *wanted, *([] if settings.eval_split else ["train"]))
    if isinstance(fitted, ImageSet) and isinstance(scored, ImageSet):
        shared = list(shared_rows(fitted, scored))
        if 0 < 2 * len(shared) <= len(fitted):  # With more, the user means to score on them, and gets a warning.
            say(f"Left out {len(shared):,} training files that are also test files.")
            fitted = without_rows(fitted, shared)
    train_names, test_names = (_class_names(split, role) for split, role in ((fitted, "training"), (scored, "test")))
    if len(train_names) < 2 and isinstance(fitted, ImageSet):
        raise UsageError("The training images are all of one class, so there is nothing to tell apart.")
    if not train_names & test_names and isinstance(fitted, ImageSet):
        raise UsageError(f"The test images share no class with the training images: {min(test_names)!r} is not one.")
    return [fitted, scored]


def _has_few_labels(split: Split) -> bool:
    return (
        isinstance(split, ImageSet) and len(class_names(split)) > 1 and len(labelled_rows(split)) <= MAX_CROSS_VALIDATED
    )


def _first_images(split: Split) -> ImageSet:
    return split if isinstance(split, ImageSet) else split.head(64)


def _class_names(split: Split, role: str) -> set[str]:
    if not (names := class_names(_first_images(split))):
        raise UsageError(
            f"The {role} images have no labels. Put them in class folders, pass --data.label_column, or give a table "
            "of paths and labels as --train."
        )
    return names
