"""Auxiliary corpora through a shared hidden layer, against linear models: `shared_layer.py CORPUS CORPUS...`.

Each form is trained on the other corpora, with one head a corpus. Its outputs or its hidden layer then join the
features of a ridge classifier at equal variance. No form has prototypes, so only the representation differs.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from common import store_rows
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GroupKFold

from dbn_notebooks import DBNRegressor, extract_features, load_corpus
from dbn_notebooks.models.linear_regressor import LinearRegressor
from dbn_notebooks.models.preprocessing import Scaler
from dbn_notebooks.utils.cache import FitCache

Dataset = tuple[np.ndarray, pd.DataFrame]  # features, and a table with the columns label and speaker
Representation = Callable[[np.ndarray], np.ndarray]


def fit_representations(datasets: list[Dataset]) -> dict[str, Representation]:
    Z = np.concatenate([Scaler(clip=3).fit(X).transform(X) for X, _ in datasets])
    heads = [pd.get_dummies(table["label"], prefix=str(i), dtype=float) for i, (_, table) in enumerate(datasets)]
    Y, cache = pd.concat(heads).to_numpy(), FitCache()  # NaN in the heads of the other corpora
    representations = {"linear outputs": LinearRegressor(penalty=4, standardise=False).fit(Z, Y).predict}
    for name, epochs in {"pre-trained": None, "random": 0}.items():
        network = DBNRegressor(standardise=False, magnitudes=False, shortcut=0, pretrain_epochs=epochs, random_state=0)
        network.fit(Z, Y, cache=cache)
        representations |= {f"{name} outputs": network.predict, f"{name} hidden layer": network.embed}
    return representations


def compare_forms(datasets: Mapping[str, Dataset]) -> None:
    """Record the mean UA over three speaker folds for each corpus, label count and form."""
    for corpus, (X, table) in datasets.items():
        representations = fit_representations([dataset for name, dataset in datasets.items() if name != corpus])
        y, scores = table["label"].to_numpy(str), defaultdict(list)
        for fold, (train, test) in enumerate(GroupKFold(3).split(X, groups=table["speaker"])):
            order = np.random.default_rng(fold).permutation(train)
            for count in (2, 5, 20):
                labelled = order[pd.Series(order).groupby(y[order]).cumcount() < count]
                Z, n = Scaler(clip=3).fit(X[labelled]).transform(X[np.r_[labelled, test]]), len(labelled)
                for form, represent in representations.items():
                    A = represent(Z)
                    inputs = np.hstack([Z, A * np.sqrt(Z[:n].var(0).sum() / A[:n].var(0).sum())], dtype=np.float32)
                    ridge = RidgeClassifier(Z.shape[1]).fit(inputs[:n], y[labelled])
                    scores[count, form].append(balanced_accuracy_score(y[test], ridge.predict(inputs[n:])))
        rows = [
            {"corpus": corpus, "labels_per_class": count, "form": form, "ua": round(100 * np.mean(values), 1)}
            for (count, form), values in scores.items()
        ]
        store_rows("shared-layer", rows, ("corpus", "labels_per_class", "form"))


if __name__ == "__main__":
    corpora = [load_corpus(source) for source in sys.argv[1:]]
    compare_forms(
        {c.name: (np.asarray(extract_features(c, "whisper-base@padded", no_vad=True)), c.table) for c in corpora}
    )
