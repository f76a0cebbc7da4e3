"""How well encoders of real video do: frozen, adapted, trained from random weights, and distilled.

python -m benchmarks.video VIDEOS TRAIN TEST --out DIR --stages frozen adapted scratch distilled

VIDEOS are the training videos, whose labels are not used. TRAIN and TEST are labelled clips or spans. Each result is a
line in DIR/results.jsonl, and a stage that is there already is not run again.
"""

import argparse
import json
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hf_jepa import embed, evaluate, export
from hf_jepa.backbones.settings import TIME_POOLINGS
from hf_jepa.evaluation.features.labelled_features import LabelledFeatures
from hf_jepa.evaluation.probes import DEFAULT_PROBES
from hf_jepa.evaluation.probes.probe import probes_named

from .protocol import timed_run
from .results_file import Result, recorded, with_stolen_share

DOWNLOAD = "facebook/dinov2-small"
STAGES = ("frozen", "adapted", "scratch", "distilled")
TIMED_CLIPS, ROUNDS = 4, 9


@dataclass(frozen=True)
class Benchmark:
    videos: Path
    train: Path
    test: Path
    out: Path
    minutes: float
    image_size: int | None  # of the frozen download

    def frozen(self) -> Result:
        return self._scores(DOWNLOAD, self.image_size)

    def adapted(self) -> Result:
        return self._trained("adapted", {"model.init_from": DOWNLOAD})

    def scratch(self) -> Result:
        result = self._trained("scratch", {})
        scores = evaluate(self.out / "scratch", self.train, self.test)
        return result | {"eval": {key: scores[key] for key in (*DEFAULT_PROBES, "baselines", "time_poolings")}}

    def distilled(self) -> Result:
        result = self._trained("distilled", {"objective.teacher": self.out / "adapted"})
        return result | {"onnx_milliseconds": self._onnx_milliseconds(["adapted", "distilled"])}

    def _trained(self, name: str, settings: dict[str, object]) -> Result:
        shared = {"data.train": self.videos, "data.label_column": "off", "max_minutes": self.minutes}
        run = with_stolen_share(partial(timed_run, self.out / name, shared | settings))
        return run | self._scores(self.out / name)

    def _scores(self, model: Path | str, image_size: int | None = None) -> Result:
        """Both probes at each time pooling. `both` is what `embed` gives by default."""
        fitted, scored = (
            embed(model, place, image_size=image_size, time_pooling="both") for place in (self.train, self.test)
        )
        assert fitted and fitted.labels and scored and scored.labels
        _, labels = np.unique(np.array(fitted.labels + scored.labels), return_inverse=True)
        rows = LabelledFeatures.of(np.concatenate([fitted.features, scored.features]), labels)
        is_test, scores = np.arange(len(rows)) >= len(fitted.ids), {}
        for time_pooling in TIME_POOLINGS:
            train, test = (rows.in_time(time_pooling).take(mask) for mask in (~is_test, is_test))
            scores[time_pooling] = {
                name: round(float((probe.predict(train, test) == test.labels).mean()), 4)
                for name, probe in probes_named(DEFAULT_PROBES).items()
            }
        return scores

    def _onnx_milliseconds(self, names: list[str]) -> dict[str, float]:
        """The median time for a clip in ONNX Runtime. The models take turns."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next model
        graphs = {name: export(self.out / name, self.out / f"{name}.onnx")["path"] for name in names}
        sessions = {name: onnxruntime.InferenceSession(graph, options) for name, graph in graphs.items()}
        seconds: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(ROUNDS):
            for name, session in sessions.items():
                shape = (TIMED_CLIPS, *session.get_inputs()[0].shape[1:])
                clips, started = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), time.perf_counter()
                session.run(["embedding"], {"pixel_values": clips})
                seconds[name].append(time.perf_counter() - started)
        return {name: round(1000 * float(np.median(each)) / TIMED_CLIPS, 2) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("videos", "train", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--image_size", type=int, help="of the frozen download")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    arguments = vars(parser.parse_args())
    stages = arguments.pop("stages")
    benchmark = Benchmark(**arguments)
    benchmark.out.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        key = {"stage": stage, "image_size": benchmark.image_size} if stage == "frozen" else {"stage": stage}
        print(json.dumps(recorded(benchmark.out / "results.jsonl", key, getattr(benchmark, stage))))


if __name__ == "__main__":
    main()
