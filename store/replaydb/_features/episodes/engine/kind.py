"""Episode sets as a kind of collection, and the writes that only they take."""

from typing import Any, ClassVar

from replaydb._core.arrays import from_bytes
from replaydb._core.errors import InvalidInput
from replaydb._features.episodes import messages as m
from replaydb._features.episodes.engine.collection import LiveEpisodes
from replaydb._features.episodes.engine.episode_log import ALONE, EpisodeLog
from replaydb._features.episodes.engine.stored import EpisodesCopier, EpisodesRecount
from replaydb._kernel.dispatch import Call, handles
from replaydb._kernel.kinds import Kind
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage import views
from replaydb._kernel.storage.entry import Entry


class EpisodesKind(Kind):
    name, article = "episodes", "an episode set"
    recount, copier = EpisodesRecount, EpisodesCopier
    rewinds = True
    state_scopes = ("format", *EpisodesCopier.kept_scopes)
    comments: ClassVar[dict[str, str]] = {
        "episode": "The episode's id, as in meta.episodes",
        "step": "Counts the episode's steps from 0",
        "terminated": "The episode reached a terminal state in this step",
        "truncated": "The episode was cut off after this step",
    }

    def live(self, registry: Registry, entry: Entry) -> LiveEpisodes:
        return LiveEpisodes(registry.context, entry, registry.held(EpisodeLog))

    def has_had_rows(self, entry: Entry) -> bool:
        """The fields of a first step arrive after those of its first observation."""
        return ("reward",) in entry.layout.number

    def shown(self, entry: Entry, fields: dict[str, Any]) -> dict[str, Any]:
        """A row holds the observation that its step led to."""
        if "obs" in fields:
            fields = {name: fields[name] for name in list(fields)[:4]} | {"next_obs": fields["obs"]} | fields
            fields["obs"] = views.fields_of(entry, "previous")["obs"]
        return fields

    def view_source(self, entry: Entry) -> str:
        """A row is a step only if the rows before it are there."""
        episode, step = (column.name for column in entry.columns[:2])

        def row_before(alias: str, distance: int) -> str:
            same = f"{alias}.collection = {entry.id} AND {alias}.{episode} = r.{episode}"
            return f"{entry.table_name} {alias} ON {same} AND {alias}.{step} + {distance} = r.{step}"

        source, depth = f"{entry.table_name} r JOIN {row_before('previous', 1)}", entry.settings.frame_stack
        return source + f" SEMI JOIN {row_before('oldest', depth)}" * (depth > 1) + f" WHERE r.collection = {entry.id}"


@handles(m.BeginEpisodes)
def begin_episodes(call: Call, write: m.BeginEpisodes) -> None:
    collection: LiveEpisodes = call.store.registry.get_of_kind(write.name, EpisodesKind.name)
    episodes, envs = from_bytes(write.episodes, "int64"), from_bytes(write.envs, "int32")
    if len(envs) not in (0, len(episodes)) or (episodes[1:] <= episodes[:-1]).any():
        raise InvalidInput(f"These episodes cannot begin in {write.name!r}.")
    collection.begin(episodes, write.stream, envs if len(envs) else ALONE, call.client.holder)


@handles(m.InterruptEpisodes)
def interrupt_episodes(call: Call, write: m.InterruptEpisodes) -> None:
    """A writer may be closed after its set has been dropped."""
    log = call.store.registry.held(EpisodeLog)
    log.interrupt(log.cuts.ended(from_bytes(write.episodes, "int64")))
