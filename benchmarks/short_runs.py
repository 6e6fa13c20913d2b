"""Times short runs on the digits with an empty cache, and a sweep at 32 lanes.

    python benchmarks/short_runs.py

Commands are timed end to end, in wall time. Use an idle machine.
docs/performance.md has the results.
"""

import tempfile
from pathlib import Path

from measuring import build_command, make_cache_environment, measure_process, time_call

from continual_jax.runs.terminal import print_table
from htcl_jax import Experiment, Sweep
from htcl_jax.study.setup import prepare_experiment

EIGHT_LEARNING_RATES = [f"er:lr={lr / 100}" for lr in range(1, 9)]


def time_cold_run(methods: list[str], order_count: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        flags = {"methods": methods, "orders": order_count, "out": f"{directory}/run"}
        return measure_process(
            build_command("htcl", "run", flags), make_cache_environment(Path(directory))
        ).wall


def time_32_lane_sweep(method: str) -> float:
    """Returns the seconds of a 32-lane sweep of `method`, excluding compilation."""
    prepared = prepare_experiment(Experiment(methods=(method,)))
    sweep = Sweep(prepared.stream, prepared.methods, prepared.orders, devices=1, lanes=32)
    sweep.run()
    return time_call(sweep.run)


def main() -> None:
    timings = []
    for order_count in (6, 120):
        er_seconds = time_cold_run(["er"], order_count)
        timings += [
            (
                "eight settings of er",
                order_count,
                time_cold_run(EIGHT_LEARNING_RATES, order_count),
                er_seconds,
            ),
            (
                "er+htcl and er+htcl-mem",
                order_count,
                time_cold_run(["er+htcl", "er+htcl-mem"], order_count),
                er_seconds,
            ),
        ]
    timings.append(
        ("er+search at 32 lanes", 120, time_32_lane_sweep("er+search"), time_32_lane_sweep("er"))
    )
    rows = [
        [
            name,
            str(order_count),
            f"{seconds_taken:.1f}",
            f"{er_seconds:.1f}",
            f"{seconds_taken / er_seconds:.2f}",
        ]
        for name, order_count, seconds_taken, er_seconds in timings
    ]
    print_table(["run", "orders", "seconds", "er alone", "ratio"], rows)


if __name__ == "__main__":
    main()
