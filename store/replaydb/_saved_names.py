"""The modules that earlier releases' pickles name. A saved model or buffer may hold a handle, and must go on loading.

Whoever moves a class or function that a `__reduce__` names adds its old place here.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_MODULES = """
    _handles.batch _handles.batch.batch _handles.buffer _handles.buffer.handle _handles.episode_writer _handles.episodes
    _handles.episodes.episode_set _handles.episodes.hindsight _handles.episodes.writer _handles.results _handles.search
    _handles.search.handle _handles.state _handles.store _connection.in_process _connection.local
    _connection.local.launch _connection.tcp _connection.tcp.client _connection.tokens _protocol _protocol.collections
    _protocol.rows _protocol.studies _pure.fields _pure.rows
"""
# Where each name is now, unless it is public.
_PLACES = {
    "_handles.state._restore": "_client.state",
    "_handles.store._restore": "_store.handle",
    "LocalAddress": "_transport.local.launch",
    "InProcessAddress": "_transport.in_process",
    "TcpAddress": "_transport.tcp.client",
    "Token": "_transport.tokens",
    "_unsealed": "_transport.tokens",
    "Drawn": "_kernel.protocol",
    "Packed": "_core.rows.layout",
    "Hold": "_features.studies.messages",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        place = _PLACES.get(f"{self.__name__.removeprefix('replaydb.')}.{name}") or _PLACES.get(name)
        return getattr(importlib.import_module(f"replaydb.{place}" if place else "replaydb"), name)


for _module in _MODULES.split():
    while _module:
        sys.modules[f"replaydb.{_module}"] = _Moved(f"replaydb.{_module}")
        _module = _module.rpartition(".")[0]
