"""The evaluators of any run that trains an encoder."""

from .dense.run_segmentation import RunSegmentation
from .evaluator import Evaluator
from .features.eval_subset import EvalSubset
from .galleries import Pictures
from .health import Health
from .objective_scores import ObjectiveScores
from .probes.evaluator import RunProbes
from .run_context import RunContext


def encoder_evaluators(
    run: RunContext, subset: EvalSubset, trains_on_labels: bool = False, is_classifier: bool = False
) -> list[Evaluator]:
    """Build an encoder run's evaluators. They share the `subset`, and the first one's features of it."""
    evaluators: list[Evaluator] = [Health(subset, run.objective.targets_of)]
    if subset.has_labels and run.may_score("knn"):
        evaluators.append(RunProbes(subset, run.data.eval_is_test, trains_on_labels, is_classifier))
    return [
        *evaluators,
        ObjectiveScores(run, subset),
        *filter(None, [RunSegmentation.find(run)]),
        Pictures(subset, run.objective),
    ]
