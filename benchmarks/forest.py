"""Compare `forest` with an unscreened random forest on the default features, in three folds of speakers.

Usage: python benchmarks/forest.py CORPUS...
"""

import sys
import time

from common import store_rows
from sklearn.ensemble import RandomForestClassifier

from dbn_notebooks import evaluate, extract_features, load_corpus

SYSTEMS = {"forest": "forest", "unscreened forest": RandomForestClassifier(500, class_weight="balanced"), "dbn": "dbn"}

if __name__ == "__main__":
    for corpus in map(load_corpus, sys.argv[1:]):
        extract_features(corpus)  # fills the cache, so that extraction is not timed
        evaluate(corpus, "dbn", folds="holdout", overrides={"augment": False}, jobs=1)  # imports torch
        for name, system in SYSTEMS.items():
            overrides, start_time = {"augment": False} if name == "dbn" else {}, time.process_time()
            results = evaluate(corpus, {name: system}, folds=3, overrides=overrides, jobs=1)
            row = {"CPU seconds": f"{time.process_time() - start_time:.0f}", **results.table().iloc[0, :2]}
            store_rows("forest", [{"corpus": corpus.name, "system": name, **row}], ("corpus", "system"))
