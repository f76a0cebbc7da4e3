"""Whole runs on the bundled sample. `make check-learning` runs these."""

from examples.custom_objective import VicReg
from hf_jepa import Recipe, train


def test_the_demo_learns_and_gets_no_warning(tmp_path, capsys):
    results = train(Recipe(output_dir=tmp_path))
    assert "Warning" not in capsys.readouterr().out
    print(results["verdict"])
    assert results["knn"] > max(0.74, results["baselines"]["untrained"]["knn"] + 0.03)


def test_the_example_objective_learns(tmp_path):
    results = train(Recipe(output_dir=tmp_path, max_steps=500), objective=VicReg)
    assert results["knn"] > results["baselines"]["untrained"]["knn"] + 0.03 and not results["warnings"]
