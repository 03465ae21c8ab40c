"""Episode sets as a kind of collection, and their one write of their own."""

from typing import Any, ClassVar

from replaydb._features.episodes import messages as m
from replaydb._features.episodes.engine.collection import LiveEpisodes
from replaydb._features.episodes.engine.episode_log import EpisodeLog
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


@handles(m.SetEpisodeStatus)
def set_episode_status(call: Call, write: m.SetEpisodeStatus) -> None:
    episodes: LiveEpisodes = call.store.registry.get_of_kind(write.name, EpisodesKind.name)
    if write.status == "open":
        episodes.begin(write.episode, write.stream, call.client.holder)
    else:
        episodes.interrupt(write.episode)
