"""UA against the number of labels, with and without auxiliary corpora. Each corpus has all the others as auxiliaries.

The unrelated task is the same auxiliary recordings labelled with the speaker's sex, from the corpora that record it.
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from common import store_rows

from dbn_notebooks import Corpus, evaluate, load_corpus

LABEL_COUNTS = (2, 5, 20, None)
CORPUS_NAMES = {name.lower(): name for name in ("EmoDB", "EmoTale", "RAVDESS")}


def measure_gains(
    corpus: Corpus,
    others: Sequence[Corpus],
    feature_name: str,
    label_counts: Sequence[int | None] = LABEL_COUNTS,
    variants: Sequence[str] = ("none", "emotion", "sex"),
    **options: Any,
) -> None:
    """Record the UA of `corpus` for each label count and kind of auxiliary task. `options` go to `evaluate`."""
    by_sex = [
        replace(other, table=other.table.assign(label=other.table["sex"])) for other in others if "sex" in other.table
    ]
    auxiliaries = {"none": None, "emotion": list(others), "sex": by_sex}
    for count in label_counts:
        for variant in variants:
            if auxiliaries[variant] == []:
                continue
            summary = evaluate(corpus, labels_per_class=count, auxiliary=auxiliaries[variant], **options).summary
            labels = {
                "corpus": CORPUS_NAMES.get(corpus.name.lower(), corpus.name),
                "features": feature_name,
                "labels_per_class": count or "all",
                "auxiliary": variant,
            }
            rows = (100 * summary[["ua", "ua_low", "ua_high"]]).round(1).reset_index().to_dict("records")
            store_rows("auxiliary", [labels | row for row in rows], (*labels, "system"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", help="corpus directories or feature tables")
    parser.add_argument("--features", default="whisper-base@padded")
    parser.add_argument("--no-vad", action="store_true")
    parser.add_argument("--systems", default="ridge,dbn")
    parser.add_argument(
        "--label-counts", type=int, nargs="+", default=LABEL_COUNTS, help="training labels of each class"
    )
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--jobs", type=int)
    options = vars(parser.parse_args())
    corpora = [load_corpus(source) for source in options.pop("corpora")]
    feature_name = options["features"] + (", no VAD" if options["no_vad"] else "")
    with tempfile.TemporaryDirectory() as directory:
        for corpus in corpora:
            others = [other for other in corpora if other is not corpus]
            measure_gains(corpus, others, feature_name, shared=directory, **options)


if __name__ == "__main__":
    main()
