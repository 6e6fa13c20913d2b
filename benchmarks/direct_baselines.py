"""Baselines for features that train no network: direct calls of scikit-learn, pandas and NumPy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from sklearn import discriminant_analysis, linear_model, mixture, naive_bayes, neighbors


class _Gaussians:
    """A mixture of four Gaussians for each class."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        models = (mixture.GaussianMixture(4, reg_covar=0.1, max_iter=10, tol=1) for _ in set(y))
        self._fitted = [model.fit(x[y == label]) for label, model in enumerate(models)]

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.argmax([model.score_samples(x) for model in self._fitted], axis=0)


# The closest scikit-learn equivalent of each order-free learner.
CLASSIFIERS: dict[str, Callable[[], Any]] = {
    "ncm": neighbors.NearestCentroid,
    "bayes": naive_bayes.MultinomialNB,
    "slda": lambda: discriminant_analysis.LinearDiscriminantAnalysis("lsqr", 1e-4),
    "fecam": lambda: discriminant_analysis.QuadraticDiscriminantAnalysis(
        solver="eigen", shrinkage=0.1
    ),
    "ranpac": linear_model.RidgeClassifier,
    "ridge": linear_model.RidgeClassifier,
    "mixture": _Gaussians,
}
# The library call that reads each file format, with no validation.
READERS: dict[str, Callable[[Path], Any]] = {
    ".npz": lambda path: dict(np.load(path)),
    ".csv": pd.read_csv,
    ".gz": pd.read_csv,
    ".xlsx": pd.read_excel,
    ".parquet": pd.read_parquet,
    ".images": lambda path: [np.asarray(Image.open(file)) for file in path.glob("*/*")],
}
