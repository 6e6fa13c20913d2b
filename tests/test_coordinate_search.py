import math

from hypothesis import given
from hypothesis import strategies as st

from continual_jax.runs.options import split_options
from papers.tuning import run_coordinate_search


@given(st.integers(0, 6), st.integers(0, 6))
def test_coordinate_search_finds_each_optimum_and_scores_no_setting_twice(best_a, best_b):
    scored_settings = []

    def score_settings(texts):
        scored_settings.extend(texts)
        options = {text: split_options(text)[1] for text in texts}
        return {
            t: -abs(int(o["a"]) - best_a) - abs(int(o["b"]) - best_b) for t, o in options.items()
        }

    axis = (range(7), 3)
    best = run_coordinate_search(
        {"m:fixed=1": {"a": axis, "b": axis}, "bare": {}}, score_settings, max_moves=3
    )
    assert best == {"m:fixed=1": f"m:a={best_a},b={best_b},fixed=1", "bare": "bare"}
    assert len(scored_settings) == len(set(scored_settings))


def test_a_diverged_candidate_is_never_selected():
    scores = {"m:a=0": 1.0, "m:a=1": math.nan, "m:a=2": math.nan}
    best = run_coordinate_search(
        {"m": {"a": (range(3), 1)}}, lambda texts: {t: scores[t] for t in texts}
    )
    assert best == {"m": "m:a=0"}
