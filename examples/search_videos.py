"""The moments in a folder of videos that fit a sentence best.

Usage: python examples/search_videos.py MODEL FOLDER "someone opens a drawer" [SECONDS IN A MOMENT]
"""

import sys

import numpy as np

from hf_jepa import embed, embed_text

if __name__ == "__main__":
    model, folder, sentence = sys.argv[1:4]
    seconds = float(sys.argv[4]) if len(sys.argv) > 4 else 4
    moments, query = embed(model, folder, window_step=seconds), embed_text(model, sentence)
    assert moments and query and moments.spans is not None

    similarity = moments.features @ query.features[0]  # Both are unit vectors.
    for row in np.argsort(-similarity)[:5]:
        start, end = moments.spans[row]
        print(f"{similarity[row]:.3f} {moments.ids[row]} from {start:.1f} to {end:.1f} s")
