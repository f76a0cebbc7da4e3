import numpy as np
import pytest
import torch
from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

from hf_jepa import UsageError
from hf_jepa.evaluation.generation.fidelity import FeatureNetwork

ONE_FEATURE = FeatureNetwork("some model", list, 1)


def test_known_distances_and_scores():
    rows = torch.tensor([[1 - 2**0.5], [1 + 2**0.5]])  # mean 1, variance 4
    standard = {"mu": np.zeros(1), "sigma": np.ones((1, 1))}
    assert ONE_FEATURE.scores(rows, standard) == pytest.approx({"frechet_distance": 2})
    assert ONE_FEATURE.scores(rows, ONE_FEATURE.statistics(rows)) == pytest.approx({"frechet_distance": 0})
    for logits, wanted in ((torch.ones(4, 4), 1), (50 * torch.eye(4), 4)):
        scores = ONE_FEATURE.scores(torch.cat([torch.rand(4, 1), logits], dim=1), standard)
        assert scores["classifier_score"] == pytest.approx(wanted)


def test_only_inceptions_scores_have_its_names(tmp_path, monkeypatch):
    """With random weights where the download would lie."""
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        patch.setattr(torch, "load", lambda *_, **__: None)
        weights = FeatureExtractorInceptionV3("", ["2048"], "unread").state_dict()
    (folder := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(weights, file := folder / URL_INCEPTION_V3.rpartition("/")[2])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    network = FeatureNetwork.load("inception", torch.device("cpu"))
    assert network(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)).shape == (1, 2048 + 1008)
    narrow, rows = FeatureNetwork(network.name, list, 1), torch.rand(3, 3)
    assert narrow.scores(rows, narrow.statistics(rows)).keys() == {"fid", "inception_score"}

    torch.save({"code": print}, file)
    with pytest.raises(UsageError, match="Cannot get Inception's weights"):
        FeatureNetwork.load("inception", torch.device("cpu"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mu": np.zeros(2), "sigma": np.eye(2)}, "has 1 features"),
        ({"mu": np.zeros(1)}, "Cannot read"),
        ({"mu": np.zeros(1).astype(object), "sigma": np.eye(1)}, "Cannot read"),
        ({"mu": np.full(1, np.nan), "sigma": np.eye(1)}, "not finite"),
    ],
)
def test_bad_statistics_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        ONE_FEATURE.read_statistics(tmp_path / "a.npz")
