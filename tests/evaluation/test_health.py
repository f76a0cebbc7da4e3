import json

import numpy as np
import pytest
import torch

from hf_jepa import Recipe, UsageError, train
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.evaluation.evaluator import Subject
from hf_jepa.evaluation.features.eval_subset import EvalSubset
from hf_jepa.evaluation.health import feature_health, health_warnings, position_share
from hf_jepa.evaluation.probes.evaluator import RunProbes
from tests.helpers import table_of

READER = ImageReader(DataSettings(), 4)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(shape[0]))


def test_known_values():
    assert feature_health(torch.tensor([[1.0, 1.0], [-1.0, -1.0]])) == pytest.approx(
        {"feature_std": 1, "feature_covariance": 2, "effective_rank": 1, "top_two_share": 1}
    )
    assert feature_health(noise(4000, 16))["effective_rank"] == pytest.approx(16, abs=0.1)
    tokens = noise(4000, 2, 8) + 3**0.5 * torch.tensor([[1], [-1]])
    assert position_share(tokens.mean(0), tokens.square().mean(0)) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (torch.ones(256, 32), "collapsed"),
        (noise(256, 2) @ noise(2, 32), "two directions hold 100%"),
        (noise(256, 1) @ noise(1, 1280) + 0.03 * noise(257, 1280)[1:], "two directions"),
        (noise(256, 32), None),
    ],
)
def test_warnings_name_the_setting_to_change(features, expected):
    warnings = health_warnings(feature_health(features), len(features))
    assert [expected in warning and "--ema_momentum" in warning for warning in warnings] == [True] * bool(expected)


def test_a_collapse_that_training_did_not_cause_blames_the_images():
    [warning] = health_warnings(feature_health(torch.ones(256, 32)), 256, first_std=0.0)
    assert "images look alike" in warning and "learning_rate" not in warning


def test_targets_that_only_know_their_position_get_a_warning():
    [warning] = health_warnings(feature_health(noise(256, 32)) | {"position_share": 0.99}, 256)
    assert "--objective.standardize_targets" in warning


@pytest.mark.parametrize("whitened", [False, True])
def test_a_run_that_is_made_to_collapse_says_so(tmp_path, capsys, whitened):
    no_teacher = {"ema_momentum": 0, "final_ema_momentum": 0, "learning_rate": 0.01, "per_device_train_batch_size": 16}
    results = train(
        Recipe(
            output_dir=tmp_path,
            max_steps=100,
            eval_steps=50,
            data={"knn_bank_size": 300, "knn_query_size": 200},
            model={"whiten_features": whitened},
            objective={"name": "ijepa", "two_views": False, "standardize_targets": False},  # Both resist a collapse.
            **no_teacher,
        )
    )
    assert results["verdict"].startswith("Something is wrong")
    assert "collapsed" in results["warnings"][0] and "fallen" in results["warnings"][-1]
    for text in (capsys.readouterr().out, *((tmp_path / name).read_text() for name in ("report.html", "README.md"))):
        assert "The features have collapsed" in text
    assert json.loads((tmp_path / "best/results.json").read_text())["steps"] == 0


def shades(names, levels):
    return table_of(np.array(levels, np.uint8)[:, None, None].repeat(4, 1).repeat(4, 2), names)


def run_probes(train, held_out, is_test=False):
    return RunProbes(EvalSubset(train, held_out, READER, 8), is_test, trains_on_labels=False, is_classifier=False)


def test_classes_are_matched_by_name():
    images = shades(["dark", "light"] * 3, [0, 255] * 3)
    assert run_probes(images, shades(["light"], [250])).pixels.scores == {"knn": 1, "linear": 1}
    with pytest.raises(UsageError, match="share no class"):
        run_probes(images, shades(["0"], [250]))


def test_queries_from_the_training_set_do_not_vote_for_themselves():
    random = np.random.default_rng(0)
    images = table_of(random.integers(256, size=(500, 4, 4), dtype=np.uint8), random.integers(10, size=500))
    assert run_probes(images, None).pixels.scores["knn"] < 0.25


@pytest.mark.parametrize("is_test", [False, True])
def test_a_test_split_has_no_say_in_the_best_step(is_test):
    images, mislabelled = (
        shades(["dark"] * 10 + ["light"] * 10, [*range(10), *range(246, 256)]),
        shades(["dark"], [200]),
    )
    subject = Subject("encoder", lambda views, _: views.float().mean((2, 3)) - 128)
    scores = run_probes(images, mislabelled, is_test).measure(subject).scores
    assert (scores["knn"], scores["selection_score"]) == (0, is_test)
