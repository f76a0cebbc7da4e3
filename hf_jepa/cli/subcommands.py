"""Each command but `train`, as a class whose fields are its arguments. It imports its work only when it runs."""

from abc import ABC, abstractmethod
from collections import ChainMap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pydantic import TypeAdapter

from ..backbones.settings import TIME_POOLINGS
from ..commands import options
from ..common.errors import UsageError, did_you_mean
from ..evaluation.probes import PROBES
from ..recipe.schema import Recipe

SHOWN = 20  # rows that are printed in place of a file
POOLING = (
    "How patch tokens become features: their mean, the means of the last four layers (last4), the class token (cls), "
    "CLIP's or SigLIP's own vector (pooler), or a dual encoder's text-aligned embedding (aligned). {}Default: auto, "
    "which is {}the pooling that the model's export records, or else mean."
)
VECTOR_POOLINGS = [pooling for pooling in options.POOLINGS if pooling != "dense"]
NUM_FRAMES = "Frames per video clip. Default: the model's, or 8 for an image model."
TIME_POOLING = (
    "How a clip's features over time become one vector: their mean, their motion about it, or both. Default: chosen by "
    "any labels, or else the one that the model's export records, or else both."
)
ANY_MODEL = "A run's output folder, or any vision encoder's folder or Hub id."


def positional(metavar: str, help: str, **more: Any) -> Any:
    """Declare an argument that is given by its place. `more` goes to argparse."""
    return field(default=None, metadata={"is_positional": True, "metavar": metavar, "help": help, **more})


def flag(metavar: Any, help: str, **more: Any) -> Any:
    """Declare a flag. If it is not given it is None, and the default of the command's function holds."""
    return field(default=None, metadata={"metavar": metavar, "help": help, **more})


def boolean(text: str) -> bool | None:
    """Read a flag's value as a recipe would."""
    return None if text == "auto" else TypeAdapter(bool).validate_python(text)


@dataclass
class Command(ABC):
    """The docstring of a subclass is its help."""

    keys: ClassVar[tuple[str, ...]] = ()  # the recipe's keys that it also takes as flags

    @abstractmethod
    def run(self, settings: dict[str, Any]) -> None:
        """`settings` are those of its `keys` that were given."""

    def arguments(self, settings: dict[str, Any]) -> dict[str, Any]:
        """What was given, as the keyword arguments of the command's function."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given | {key.removeprefix("data."): value for key, value in settings.items()}


@dataclass
class _RunsAModel(Command):
    bf16: bool | None = flag(
        "true|false",
        "Compute in bfloat16; false is exact fp32. Default: half precision where it is faster and keeps the features.",
        nargs="?",
        const=True,
        type=boolean,
    )


@dataclass
class _OnFeatures(_RunsAModel):
    model: str = positional("MODEL", ANY_MODEL)
    pooling: str | None = flag(
        None, POOLING.format("", "aligned for a dual encoder, otherwise "), choices=VECTOR_POOLINGS
    )
    image_size: int | None = flag("N", "Input resolution, in pixels. Default: the model's.")
    batch_size: int | None = flag("N", "Batch size. Default: 64, or fewer for large inputs.")
    num_workers: int | None = flag("N", "Number of data loader workers. Default: 0 on a CPU, and up to 8 on a GPU.")
    num_frames: int | None = flag("N", NUM_FRAMES)
    time_pooling: str | None = flag(None, TIME_POOLING, choices=TIME_POOLINGS)


@dataclass
class _OnViews(_OnFeatures):
    clips: int | None = flag("N", "Number of clips to take from each video. Default: as many as cover it, up to 8.")
    crops: int | None = flag("N", "Number of spatial crops of each video clip. Default: 1.")


@dataclass
class Embed(_OnViews):
    """Compute an embedding for each image, video or text, and write them to a file."""

    keys = options.EMBED_FLAGS

    data: str | None = positional(
        "DATA", "Images or videos: anything that --data.train takes. All splits are embedded by default.", nargs="?"
    )
    out: str = flag("FILE", "Output file: .parquet, .csv, .npy or .safetensors.", required=True)
    pooling: str | None = flag(
        None,
        POOLING.format("dense keeps every patch. ", "aligned for a dual encoder, otherwise "),
        choices=options.POOLINGS,
    )
    text: list[str] | None = flag("TEXT", "Texts to embed with a dual encoder, instead of DATA.")
    text_file: Path | None = flag("FILE", "Texts to embed, instead of DATA: a .txt file with one per line, or a table.")
    window_step: float | None = flag(
        "SECONDS", "Embed sliding windows of each video, one every SECONDS, instead of writing one row per video."
    )

    def run(self, settings: dict[str, Any]) -> None:
        if [self.data, self.text, self.text_file].count(None) != 2:
            raise UsageError("Give one of DATA, --text and --text_file. See `hf-jepa embed --help`.")
        if self.data is None:
            self._check_for_text(settings)
        from ..commands.embed import embed, embed_text, embed_text_file

        if self.text:
            embed_text(self.model, self.text, self.out, bf16=self.bf16)
        elif self.text_file:
            embed_text_file(self.model, self.text_file, self.out, settings.get("data.caption_column"), self.bf16)
        else:
            embed(**self.arguments(settings))

    def _check_for_text(self, settings: dict[str, Any]) -> None:
        check_keys(settings, () if self.text else ("data.caption_column",))
        harmless = {"pooling": ("auto", "aligned"), "clips": (1,), "crops": (1,)}
        for name, value in self.arguments({}).items():
            if name not in ("model", "out", "text", "text_file", "bf16") and value not in harmless.get(name, ()):
                raise UsageError(f"--{name} is for images and videos, and not for text. Leave it out.")


@dataclass
class Eval(_OnViews):
    """Measure an encoder's accuracy with kNN and linear probes, and compare it with baselines."""

    keys = options.EVAL_FLAGS

    pooling: str | None = flag(None, POOLING.format("", ""), choices=VECTOR_POOLINGS)
    train: str | None = flag("DATA", "Labelled data to fit the probes on, or the file that `embed` wrote for it.")
    test: str | None = flag(
        "DATA",
        "Data to evaluate on. Default: the test or validation split of --train. Without --train, a dual encoder is "
        "evaluated on it by retrieval and zero-shot classification.",
    )
    prompts: list[str] | None = flag(
        "TEXT", "Prompt templates for zero-shot classification, with {} for the class name."
    )
    probes: list[str] | None = flag(
        None,
        "Probes to fit on the frozen features. Default: knn linear, or segment for images that have only masks.",
        choices=ChainMap({options.SEGMENT: ""}, PROBES),
    )
    shots: list[str] | None = flag(
        "N", "Also fit the probes on few labels: a percentage of each class (1%%, 10%%), or N samples per class."
    )
    baselines: list[str] | None = flag(
        "MODEL",
        "Other encoders to score on the same samples, each at its best pooling, centring and resolution. The "
        "model's parent joins them. Default: only the parent of an adapted model; `none` leaves that out too.",
    )
    json: str | None = flag("FILE", "Write the scores to this JSON file.")
    out: str | None = flag("FILE", "Write each held-out prediction to this CSV file, the most doubtful label first.")

    def run(self, settings: dict[str, Any]) -> None:
        from ..commands.evaluate import evaluate, report_scores

        if self.baselines == ["none"]:
            self.baselines = []
        report_scores(evaluate(**self.arguments(settings)))


@dataclass
class Select(_OnFeatures):
    """Choose the images or videos that are most worth labelling."""

    keys = options.SELECT_FLAGS

    data: str = positional("DATA", "Images or videos to choose from, or the file that `embed` wrote for them.")
    count: int | None = flag("N", "Number of samples to choose. Default: 30.")
    out: str | None = flag("FILE", "CSV file to write, with id and an empty label. Default: print the first ids.")
    train: str | None = flag("LABELLED", "The labels so far. The new samples come from what those do not cover.")

    def run(self, settings: dict[str, Any]) -> None:
        from ..commands.select import select

        chosen = select(**self.arguments(settings))
        if self.out is None:
            _say_rows([[id] for id in chosen])


@dataclass
class Predict(_OnFeatures):
    """Predict a label for each image or video, with a classifier or from any encoder and a few labels."""

    keys = options.PREDICT_FLAGS

    data: str = positional("DATA", "Images or videos to label, or the file that `embed` wrote for them.")
    pooling: str | None = flag(
        None, "As in `hf-jepa embed`. Default: auto, which is chosen by the labels in --train.", choices=VECTOR_POOLINGS
    )
    out: str | None = flag("FILE", "CSV file to write, with id, label and confidence. Default: print the first rows.")
    train: str | None = flag(
        "LABELLED", "Labelled data, such as a CSV file, to fit a linear model to. A classifier needs none."
    )
    save: str | None = flag("DIR", "Save the encoder and the fitted model as a classifier, in this new folder.")
    json: str | None = flag("FILE", "Write the cross-validated score to this JSON file.")
    window_step: float | None = flag(
        "SECONDS", "Label each video every SECONDS, in windows as long as the labelled clips. Adds start and end."
    )

    def run(self, settings: dict[str, Any]) -> None:
        from ..commands.predict import predict

        found = predict(**self.arguments(settings))
        confidences = [] if found.confidences is None else [found.confidences]
        spans = [] if found.spans is None else found.spans.T.tolist()
        if self.out is None:
            _say_rows(list(zip(found.ids, *spans, found.labels, *confidences, strict=True)))


@dataclass
class Search(_OnFeatures):
    """Find the images or videos that are most like given ones or a sentence, or the near-duplicates in a set."""

    keys = options.SEARCH_FLAGS

    data: str = positional("DATA", "Images or videos to search in, or the file that `embed` wrote for them.")
    out: str | None = flag("FILE", "CSV file to write, with query, id and similarity. Default: print the first rows.")
    like: list[str] | None = flag("FILE", "Files or folders to search for. Default: find near-duplicates.")
    text: list[str] | None = flag("TEXT", "Sentences to search for, with a dual encoder.")
    groups: str | None = flag("FILE", "Write the near-duplicates to this CSV file as groups, with the one to keep.")
    top: int | None = flag("N", "Most matches for each query. Default: 10.")
    min_similarity: float | None = flag(
        "X", "Least cosine similarity of a match. Default: any, or 0.98 for near-duplicates."
    )

    def run(self, settings: dict[str, Any]) -> None:
        from ..commands.search import search

        matches = search(**self.arguments(settings))
        if self.out is None:
            _say_rows(matches)


@dataclass
class Anomalies(_RunsAModel):
    """Score how odd each image or video is, and show where, knowing only good ones."""

    keys = options.ANOMALY_FLAGS

    model: str = positional("MODEL", f"{ANY_MODEL} Or a detector that --save wrote.")
    data: str | None = positional("DATA", "Images or videos to score. With --save they may be left out.", nargs="?")
    out: str | None = flag("FILE", "CSV file to write, with id, score and is_anomaly. Default: print the first rows.")
    good: str | None = flag(
        "DATA", "Good images. Default: the training split of DATA, whose test split is then scored."
    )
    good_label: str | None = flag(
        "CLASS", "The class of the good images, if they have labels. Default: good, ok or normal."
    )
    save: str | None = flag("DIR", "Save the encoder and what it knows of the good images, in this new folder.")
    maps: str | None = flag("DIR", "Write a heat map of each image to this new folder.")
    json: str | None = flag("FILE", "Write the threshold, and any AUROC, to this JSON file.")
    image_size: int | None = flag(
        "N", "Shorter side of the input, in pixels. Default: up to about 1,000 patches in all."
    )

    def run(self, settings: dict[str, Any]) -> None:
        from ..commands.anomalies import anomalies

        found = anomalies(**self.arguments(settings))
        if self.out is None:
            _say_rows(list(zip(found.ids, found.scores, strict=True)))


@dataclass
class Segment(_RunsAModel):
    """Write a mask for each image, with a saved segmenter or from any encoder and a few masks."""

    keys = options.SEGMENT_FLAGS

    model: str = positional("MODEL", f"{ANY_MODEL} Or a segmenter that --save wrote.")
    data: str | None = positional("DATA", "Images to segment. With --save they may be left out.", nargs="?")
    out: str | None = flag("DIR", "Write a PNG mask for each image to this new folder.")
    train: str | None = flag("DATA", "Images with masks or outlines to learn from. A segmenter needs none.")
    save: str | None = flag("DIR", "Save the encoder and the fitted model as a segmenter, in this new folder.")
    json: str | None = flag("FILE", "Write the held-out score to this JSON file.")
    image_size: int | None = flag("N", "Shorter side of the input, in pixels. Default: up to 24 patches.")

    def run(self, settings: dict[str, Any]) -> None:
        if self.data is not None and self.out is None:
            raise UsageError("Give a new folder for the masks as --out.")
        from ..commands.segment import segment

        segment(**self.arguments(settings))


@dataclass
class Show(_RunsAModel):
    """Visualise an encoder's patch features, or a decoder's reconstructions."""

    keys = options.SHOW_FLAGS

    model: str = positional("MODEL", ANY_MODEL)
    files: list[str] = positional("FILE", "Image or video files to visualise.")
    out: str = flag("FILE", "The picture to write, such as picture.png.", required=True)
    patch: list[int] | None = flag(
        ("ROW", "COLUMN"),
        "Position of the query patch for the similarity map, or of the block that is hidden from a decoder, counted "
        "from 0. Default: the middle.",
        nargs=2,
    )
    image_size: int | None = flag("N", "Input resolution, in pixels. Default: the model's.")
    num_frames: int | None = flag("N", NUM_FRAMES)

    def run(self, settings: dict[str, Any]) -> None:
        from ..commands.show import show

        show(**self.arguments(settings))


@dataclass
class Generate(_RunsAModel):
    """Generate images of each class with a trained prior, and optionally compare them with real images."""

    keys = options.IMAGE_READING_FLAGS

    model: str = positional("MODEL", "Folder or Hub id of a model trained with --objective.name prior.")
    out: str = flag("DIR", "Output folder. Each class gets a subfolder.", required=True)
    per_class: int | None = flag("N", "Number of images to generate for each class. Default: 10.")
    num_slots: int | None = flag("N", "Number of slots for each image. Default: all that the prior was trained on.")
    guidance: float | None = flag("X", "Classifier-free guidance scale; 1 turns guidance off. Default: the model's.")
    guidance_schedule: str | None = flag(
        "X", "Schedule of the guidance scale over the slots: linear or constant. Default: the model's."
    )
    temperature: float | None = flag(
        "X", "Sampling temperature, which scales the injected noise. Default: the model's."
    )
    seed: int | None = flag("N", "Random seed. The same seed and batch size give the same images. Default: 0.")
    batch_size: int | None = flag("N", "Number of images to generate at once. Default: 50.")
    real: str | None = flag("DATA", "Real images, or a .npz file of their statistics, to score against (FID).")
    feature_network: str | None = flag(
        "MODEL", "Feature network for the scores against --real: inception (the default), or an image model."
    )
    save_statistics: str | None = flag("FILE", "Write the feature statistics of the --real images to this .npz file.")
    json: str | None = flag("FILE", "Write the scores to this JSON file.")

    def run(self, settings: dict[str, Any]) -> None:
        from ..commands.generate import generate
        from ..common.console import say

        results = generate(**self.arguments(settings))
        say(f"Wrote {results['images']:,} images to {self.out}")
        for name in sorted(results.keys() - {"images"}):
            say(f"{name}: {results[name]:.4g}")


@dataclass
class Export(Command):
    """Write a model as an ONNX graph, which runs without Python, or an encoder as a stock backbone."""

    model: str = positional("MODEL", "A run's output folder, or any vision model's folder or Hub id.")
    out: str = positional("OUT", "A file that ends in .onnx, or a folder for model.onnx or the backbone.")
    format: str | None = flag(None, "The format to write. Default: onnx.", choices=options.EXPORT_FORMATS)
    pooling: str | None = flag(
        None, "How the output `embedding` is made, as in `hf-jepa embed`.", choices=options.EXPORT_POOLINGS
    )
    image_size: int | None = flag("N", "Input resolution, in pixels. Default: the model's.")
    num_frames: int | None = flag("N", f"{NUM_FRAMES} With it, an image model's graph takes clips.")
    time_pooling: str | None = flag(None, "As in `hf-jepa embed`.", choices=TIME_POOLINGS)

    def run(self, settings: dict[str, Any]) -> None:
        from ..commands.export import export

        export(**self.arguments(settings))


@dataclass
class Convert(Command):
    """Turn a checkpoint of a run, of Meta's I-JEPA code or of TorchWM into a transformers model."""

    keys = ("model.num_attention_heads", "hub_license")

    checkpoint: Path = positional("CHECKPOINT", "A run's checkpoint-N folder, or a .pth.tar file.")
    folder: Path = positional("OUT_DIR", "Output folder, which must be new or empty.")
    encoder: str | None = flag(
        None,
        "Which of the checkpoint's encoders to convert. Default: target, the EMA of the student.",
        choices=("target", "student"),
    )

    def run(self, settings: dict[str, Any]) -> None:
        recipe = Recipe.from_layers(settings)
        heads = recipe.model.num_attention_heads if recipe.model.is_set("num_attention_heads") else None
        from ..commands.convert import convert

        convert(self.checkpoint, self.folder, self.encoder or "target", heads, recipe.hub_license)


@dataclass
class Push(Command):
    """Upload a finished run's model to the Hub."""

    keys = ("hub_private_repo", "hub_overwrite")

    folder: Path = positional("DIR", "The run's output folder.")
    repo_id: str = positional("REPO_ID", "The Hub repository to upload to, as org/name.")

    def run(self, settings: dict[str, Any]) -> None:
        recipe = Recipe.from_layers(settings)
        from ..hub.push import push

        address = push(self.folder, self.repo_id, private=recipe.hub_private_repo, overwrite=recipe.hub_overwrite)
        print(f"Pushed to {address}")


COMMANDS = (Embed, Eval, Select, Predict, Search, Anomalies, Segment, Show, Generate, Export, Convert, Push)


def check_keys(settings: dict[str, Any], allowed: tuple[str, ...]) -> None:
    if unknown := sorted(settings.keys() - set(allowed)):
        raise UsageError(f"This command has no flag --{unknown[0]}.{did_you_mean(unknown[0], allowed)} See its --help.")


def _say_rows(rows: list[Any]) -> None:
    from ..common.console import say

    for row in rows[:SHOWN]:
        say("  ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row))
    if len(rows) > SHOWN:
        say(f"... and {len(rows) - SHOWN:,} more rows. To keep them, pass --out with a CSV file.")
