"""Reading a graph in the JSON format of https://github.com/msr-fiddle/dnn-partitioning.

It calls an accelerator an FPGA. Other keys than these are ignored:

    {"maxFPGAs": 2, "maxCPUs": 1, "maxSizePerFPGA": 16e9,
     "nodes": [{"id": 1, "supportedOnFpga": true, "cpuLatency": 7.0, "fpgaLatency": 0.7, "size": 1e8, "colorClass": 1},
               {"id": 2, "supportedOnFpga": true, "cpuLatency": 9.0, "fpgaLatency": 0.9, "size": 5e7}],
     "edges": [{"sourceId": 1, "destId": 2, "cost": 0.002}]}

- An action lists each node's device in the file's node order. Accelerators are numbered first, from 0, then CPUs.
- A CPU's load is the sum of its nodes' cpuLatency. An accelerator's is the sum of their fpgaLatency, plus, once per
  node, the cost of every node whose output enters or leaves it.
- A placement is infeasible, and scores infinity, if the sizes on an accelerator exceed maxSizePerFPGA, a node that is
  not supportedOnFpga is on one, or two nodes of one colorClass are apart.
- The edges form no cycle, and those from one node have one cost. A file has at most 64 MiB, 100,000 nodes and 256
  devices of each kind.
"""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

import replaydb
from replaydb.demo._placement import Edge, Graph, Node, Problem

_MOST_BYTES = 64 * 2**20
_FORMAT = (
    "A graph is a JSON object with maxFPGAs, maxCPUs, maxSizePerFPGA, nodes (id, supportedOnFpga, cpuLatency, "
    "fpgaLatency, size and an optional colorClass) and edges (sourceId, destId, cost)."
)


def _loosely(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).lower()


# A key in another spelling must not pass for an absent one, since colorClass is optional.
_KEYS = {_loosely(f.encode_name): f.encode_name for kind in (Problem, Node, Edge) for f in msgspec.structs.fields(kind)}
_KEYS["colourclass"] = "colorClass"


def read_graph(path: Path) -> Graph:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        raise replaydb.FileMissing(f"There is no graph file at {str(path)!r}.") from None
    except OSError as error:
        raise replaydb.InvalidInput(f"Cannot read the graph {str(path)!r}: {error.strerror}.") from None
    try:
        return Graph(msgspec.convert(_parse(data), Problem, strict=False))
    except json.JSONDecodeError as error:
        cause = f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg}). {_FORMAT}"
    except msgspec.ValidationError as error:
        cause = f"{error}. {_FORMAT}"
    except RecursionError:
        cause = f"it nests too deeply. {_FORMAT}"
    except ValueError as error:
        cause = f"{error}."
    raise replaydb.InvalidInput(f"Cannot use the graph {str(path)!r}: {cause}")


def _parse(data: bytes) -> Any:
    if len(data) > _MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {_MOST_BYTES >> 20} MiB")
    # Bytes that are not UTF-8 stay distinct, and only ever serve as names.
    return json.loads(data.decode(json.detect_encoding(data), "surrogateescape"), object_pairs_hook=_known_keys)


def _known_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if name := _KEYS.get(_loosely(key)):
            if name in found and found[name] != value:
                raise ValueError(f"one object gives {name} twice, with different values")
            found[name] = _plain(value)
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
