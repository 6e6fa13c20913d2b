"""The ten control tasks, and the PPO settings of each environment."""

from typing import NamedTuple

from casper_jax.rl.environments import Physics
from casper_jax.rl.ppo import PPOSettings


class ControlTask(NamedTuple):
    """The name of a Brax environment, and the multipliers of its physics."""

    environment_name: str
    physics: Physics = Physics()

    @property
    def name(self) -> str:
        """The task's name in tables, such as `hopper, gravity 0.7`."""
        changes = [
            f"{name} {multiplier:g}"
            for name, multiplier in self.physics._asdict().items()
            if multiplier != 1
        ]
        return ", ".join([self.environment_name, *changes])


TASKS = (
    ControlTask("hopper"),
    ControlTask("hopper", Physics(gravity=0.7)),
    ControlTask("hopper", Physics(friction=0.5)),
    ControlTask("hopper", Physics(motors=0.7)),
    ControlTask("walker2d"),
    ControlTask("walker2d", Physics(gravity=1.3)),
    ControlTask("walker2d", Physics(motors=0.7)),
    ControlTask("ant"),
    ControlTask("ant", Physics(gravity=1.5)),
    ControlTask("ant", Physics(friction=0.5)),
)
# A shorter horizon makes a biped lunge and fall, and a longer one makes it stand still.
PPO_SETTINGS = {
    "hopper": PPOSettings(
        round_count=12,
        discount=0.985,
        gae_lambda=0.92,
        entropy_weight=0.003,
        max_rewarded_speed=1.2,
    ),
    "walker2d": PPOSettings(
        round_count=12, discount=0.98, gae_lambda=0.9, entropy_weight=0.002, max_rewarded_speed=1.2
    ),
    "ant": PPOSettings(round_count=8, discount=0.97, initial_action_std=0.3, entropy_weight=0.002),
}
