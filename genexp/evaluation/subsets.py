"""The subsets of an evaluation's samples that get metrics of their own, each under a prefix of its own."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from genexp.evaluation.metric import Metric, Samples

WHOLE, MACRO, UNSEEN, GROUP = "", "macro/", "unseen/", "by/"


def subsets_of(samples: Samples, grouped: bool) -> dict[str, Samples]:
    """Return the samples by prefix: all of them, each group as `by/<group>/`, and `unseen/` if any was trained on."""
    subsets: dict[str, Samples] = {WHOLE: samples}
    if grouped:
        groups: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
        for sample in samples:
            # These are the scores that it has when its group alone is the corpus.
            groups[sample["group"]].append({**sample, **sample.get("within_group", {})})
        subsets |= {f"{GROUP}{name}/": groups[name] for name in sorted(groups)}
    unseen = [sample for sample in samples if not sample.get("seen_in_training")]
    if 0 < len(unseen) < len(samples):
        subsets[UNSEEN] = unseen
    return subsets


def group_prefixes(prefixes: Iterable[str]) -> list[str]:
    return [prefix for prefix in prefixes if prefix.startswith(GROUP)]


def with_subsets(metrics: Mapping[str, Metric], groups: Iterable[str], unseen: bool) -> dict[str, Metric]:
    """Return the declared metrics, and a copy of them under each subset's prefix and under `macro/`."""
    group_names = sorted(groups)
    prefixes = [MACRO] if group_names else []
    if unseen:
        prefixes.append(UNSEEN)
    prefixes += [f"{GROUP}{name}/" for name in group_names]
    declared = dict(metrics)
    for prefix in prefixes:
        for name, metric in metrics.items():
            declared.setdefault(prefix + name, replace(metric, mean_of=None))
    return declared


def clusters_of(samples: Samples) -> list[int]:
    """Return each sample's cluster, as the index of the cluster's first row. Without `cluster_by` that is its own."""
    return [sample.get("in_cluster", sample.get("index", position)) for position, sample in enumerate(samples)]
