"""What the usual tools call the parts of a transition, and the marks of an episode's end."""

from replaydb._files.chunk import loose

# The first of a role's names that a file has is the one that counts.
NAMES = {
    "obs": ("obs", "observations", "observation", "states", "state"),
    "next_obs": ("next_obs", "next_observations", "next_observation", "next_states", "next_state"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "terminals", "terminal", "terminations", "is_terminal"),
    "truncated": ("truncated", "timeouts", "timeout", "truncations", "truncateds", "time_outs"),
    "done": ("done", "dones"),  # an end, which learners take for a terminal state unless told otherwise
    "end": ("episode_terminals", "episode_ends", "episode_end", "is_last"),  # every end, of whatever kind
    "start": ("episode_starts", "episode_start", "is_first"),
    "episode": (
        *("episode", "episode_id", "episode_ids", "episode_index", "episode_idx", "eps_id"),
        *("traj_id", "traj_ids", "trajectory", "trajectory_id"),
    ),
    "step": ("step",),
}
ENDING_ROLES = ("terminated", "truncated", "done", "end", "start", "episode")

_ROLES = {name.replace("_", ""): role for role, names in NAMES.items() for name in names}


def plain(name: str) -> str:
    return loose(name).replace("_", "").replace("-", "")


def role_of(name: str) -> str | None:
    return _ROLES.get(plain(name))
