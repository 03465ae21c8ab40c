"""An episode lies on the shard of its stream."""

from replaydb._features.episodes import messages as m
from replaydb._transport.shards.router import Router, places


@places(m.SetEpisodeStatus)
def set_status(router: Router, write: m.SetEpisodeStatus) -> dict[int, m.SetEpisodeStatus]:
    shard = router.placer.of_stream(write.stream)
    if write.status == "open":
        router.placer.open_episodes[write.name, write.episode] = shard
    else:
        router.placer.open_episodes.pop((write.name, write.episode), None)
    return {shard: write}
