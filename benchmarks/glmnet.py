"""An adapter that runs R's cv.glmnet with lambda.min. It needs Rscript and glmnet (Debian: r-cran-glmnet)."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

ALPHAS = ("0.02", "0.5", "1")
SCRIPT_PATH = Path(__file__).with_suffix(".R")


def select_family(y):
    if y.dtype.kind == "f":
        return "cox" if y.ndim == 2 else "gaussian"
    return "binomial" if len(set(y)) == 2 else "multinomial"


def fit_glmnet(X, y, inner_folds, new_X, panel_size, alphas=ALPHAS):
    """Fit glmnet at each of `alphas`, and return its CPU seconds and its predictions for `new_X`, both by method.

    `y` holds class codes from 0, floats, or a time and an event per row. The method "tuned" uses the alpha with the
    lowest cross-validated loss.
    """
    family = select_family(y)
    alpha_names = [f"alpha {alpha}" for alpha in alphas]
    panel_names = [f"panel {alpha}" for alpha in alphas if float(alpha) >= 0.5]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        X.astype(float).tofile(directory / "x")
        new_X.astype(float).tofile(directory / "new_x")
        np.savetxt(directory / "y", y)
        np.savetxt(directory / "folds", inner_folds + 1)
        command = ["Rscript", SCRIPT_PATH, directory, str(X.shape[1]), family, str(panel_size), *alphas]
        output = subprocess.check_output(command, text=True)
        times, losses = np.loadtxt(output.splitlines(), ndmin=2).T
        predictions = {
            name: np.fromfile(directory / name).reshape(-1, len(new_X)).T for name in alpha_names + panel_names
        }
    predictions["tuned"] = predictions[alpha_names[losses.argmin()]]
    if family == "binomial":
        predictions = {name: np.hstack([1 - probability, probability]) for name, probability in predictions.items()}
    seconds = dict(zip(alpha_names, times, strict=True)) | {"tuned": times.sum()}
    return seconds, predictions
