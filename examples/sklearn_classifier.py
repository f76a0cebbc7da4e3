"""Cross-validate a scikit-learn classifier on the features of a folder with one folder per class.

Usage: python examples/sklearn_classifier.py MODEL FOLDER
"""

import sys

from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hf_jepa import embed

if __name__ == "__main__":
    model, folder = sys.argv[1:]
    images = embed(model, folder)
    assert images

    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    print(f"Accuracy: {cross_val_score(classifier, images.features, images.labels).mean():.1%}")
