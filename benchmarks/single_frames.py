"""The control for the video sample: can its labels be told from one frame?

python -m benchmarks.single_frames RUN
"""

import sys

from hf_jepa import evaluate
from hf_jepa.data.image_set import ImageSet
from hf_jepa.data.sources.sample_videos import open_video_sample
from hf_jepa.evaluation.report.tables import score_table


def main(run: str) -> None:
    splits = [split for split in open_video_sample().splits.values() if isinstance(split, ImageSet)]
    for title, frames in (("Clips", slice(None)), ("One frame, repeated", slice(3, 4))):
        train, test = (
            [(item.fetch()[frames], item.label) for item in map(split.item, range(len(split)))] for split in splits
        )
        print(f"{title}\n{score_table(evaluate(run, train, test))}")


if __name__ == "__main__":
    main(sys.argv[1])
