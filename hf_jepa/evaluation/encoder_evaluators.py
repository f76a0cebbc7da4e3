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
    run: RunContext, trains_on_labels: bool, is_classifier: bool, always_cross_validates: bool = False
) -> list[Evaluator]:
    """Build an encoder run's evaluators. They share one subset of the data, and the first one's features of it."""
    subset = EvalSubset(
        run.data.train,
        run.data.eval,
        run.reader,
        run.batch_size,
        run.may_cross_validate,
        always_cross_validates,
        run.pooling,
    )
    run.unreadable |= subset.unreadable
    run.unreadable_held_out |= subset.unreadable_held_out
    evaluators: list[Evaluator] = [Health(subset, run.objective.targets_of)]
    if subset.has_labels and run.may_score("knn"):
        evaluators.append(RunProbes(subset, run.data.eval_is_test, trains_on_labels, is_classifier))
        run.warnings += subset.warnings
    return [
        *evaluators,
        ObjectiveScores(run, subset),
        *filter(None, [RunSegmentation.find(run)]),
        Pictures(subset, run.objective),
    ]
