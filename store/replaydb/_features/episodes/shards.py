"""An episode lies on the shard of its stream."""

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import from_bytes
from replaydb._features.episodes import messages as m
from replaydb._transport.shards.router import Router, places


@places(m.BeginEpisodes)
def begin(router: Router, write: m.BeginEpisodes) -> dict[int, m.BeginEpisodes]:
    if not write.envs:
        return {router.placer.of_stream(write.stream): write}
    episodes, envs = from_bytes(write.episodes, "int64"), from_bytes(write.envs, "int32")
    shards = router.placer.of_streams(f"{write.stream}-0", envs)
    return {
        shard: replace(write, episodes=episodes[shards == shard].tobytes(), envs=envs[shards == shard].tobytes())
        for shard in np.unique(shards).tolist()
    }
