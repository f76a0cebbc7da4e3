"""The images in a folder that look most like one image.

Usage: python examples/similarity_search.py MODEL FOLDER IMAGE
"""

import sys

import numpy as np

from hf_jepa import embed

if __name__ == "__main__":
    model, folder, image = sys.argv[1:]
    gallery, query = embed(model, folder), embed(model, image)
    assert gallery and query

    lengths = np.linalg.norm(gallery.features, axis=1) * np.linalg.norm(query.features[0])
    similarity = gallery.features @ query.features[0] / lengths
    for row in np.argsort(-similarity)[:5]:
        print(f"{similarity[row]:.3f} {gallery.ids[row]}")
