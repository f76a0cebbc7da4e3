"""The control for the video sample: can its labels be told from one frame?

python -m benchmarks.single_frames RUN
"""

import sys

from hf_jepa import evaluate
from hf_jepa.data.settings import VIDEO_SAMPLE, DataSettings
from hf_jepa.data.sources.locations import list_source
from hf_jepa.evaluation.report.tables import score_table


def main(run: str) -> None:
    splits = list_source(VIDEO_SAMPLE, DataSettings(media="video")).tables
    for title, frames in (("Clips", slice(None)), ("One frame, repeated", slice(3, 4))):
        train, test = ([(item.fetch()[frames], item.label) for item in split.items()] for split in splits)
        print(f"{title}\n{score_table(evaluate(run, train, test))}")


if __name__ == "__main__":
    main(sys.argv[1])
