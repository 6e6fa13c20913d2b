"""The opening sentences of a report: one for each method."""

import pandas as pd

from htcl_jax import statistics
from htcl_jax.study.scores import get_metric


def describe_findings(runs: pd.DataFrame, comparison: pd.DataFrame, metric: str) -> list[str]:
    """Returns a sentence for each method on its difference from the baseline and its variance.

    Each says whether the method is better than the baseline, and whether the order or the seed
    affects it more.

    Args:
      runs: every run, with NaN for the metrics of a diverged run.
      comparison: the result of `statistics.compare` for `runs`.
      metric: the column of `runs` to compare.
    """
    (title, spec, sign), sentences = get_metric(metric), []
    comparison_by_method = comparison.set_index("method")
    variances = statistics.variance_split(runs, metric).set_index("method")
    for method, method_runs in runs.groupby("method", sort=False):
        if method_runs[metric].hasnans:
            diverged_count = method_runs[metric].isna().sum()
            sentences.append(
                f"{method} diverged in {diverged_count} of {len(method_runs)} runs, "
                "so it has no score."
            )
            continue
        verdict = "is the baseline" if len(comparison) else "is the only method"
        if method in comparison_by_method.index:
            verdict = _describe_difference(
                comparison_by_method.loc[str(method)].to_dict(), sign, spec
            )
        order_variance, seed_variance, interaction_variance = variances.loc[str(method)].to_numpy()
        if method_runs["order"].nunique() < 2 or method_runs["seed"].nunique() < 2:
            variance_text = "it takes two orders and two seeds to say which matters more"
        else:
            std_texts = [
                format((variance + interaction_variance) ** 0.5, spec)
                for variance in (order_variance, seed_variance)
            ]
            order_std, seed_std = map(float, std_texts)
            variance_text = "the order and the seed mattered about as much"
            if not order_std:
                variance_text = "the order did not matter"
            elif order_std > 1.25 * seed_std:
                variance_text = "the order mattered more than the seed"
            elif seed_std > 1.25 * order_std:
                variance_text = "the seed mattered more than the order"
            variance_text += f" (± {std_texts[0]} by order, ± {std_texts[1]} by seed)"
        sentences.append(
            f"{method} ({title} {method_runs[metric].mean():{spec}}) {verdict}; {variance_text}."
        )
    return sentences


def _describe_difference(row: dict, sign: int, spec: str) -> str:
    """Returns a phrase that compares a method with the baseline, from its comparison `row`."""
    baseline, difference = row["baseline"], row["difference"]
    low, high = row["difference_low"], row["difference_high"]
    if pd.isna(difference):
        return f"cannot be compared with {baseline}, which diverged"
    if pd.isna(low):
        return f"was not tested against {baseline}, since there is one seed ({difference:+{spec}})"
    claim = "not distinguishable from"
    if low > 0 or high < 0:
        claim = "better than" if sign * difference > 0 else "worse than"
    return f"is {claim} {baseline} ({difference:+{spec}}, from {low:+{spec}} to {high:+{spec}})"
