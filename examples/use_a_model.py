"""Features of an image from a trained encoder, with plain transformers.

Usage: python examples/use_a_model.py MODEL IMAGE
"""

import sys

from transformers import pipeline

model, image = sys.argv[1:]

patches = pipeline("image-feature-extraction", model=model)(image)[0]
print(f"{len(patches)} patch vectors of {len(patches[0])} numbers")

vector = pipeline("image-feature-extraction", model=model, trust_remote_code=True)(image, pool=True)[0]
print(f"One vector for the image, starting {vector[:3]}")
