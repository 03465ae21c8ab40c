"""A real Ray cluster that stays on loopback and asks nothing of any other address."""

import os
import secrets
import shutil
import tempfile
from contextlib import contextmanager
from unittest import mock

import pytest

# Ray reads these when it is imported, and its own processes inherit them.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: loopback, and no search for an outward route
os.environ["RAY_AUTH_MODE"] = "token"
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray would keep one in the home folder
os.environ.update(RAY_worker_register_timeout_seconds="240", RAY_worker_niceness="0")  # other tests keep the cores busy
os.environ.pop("RAY_ADDRESS", None)

_users = 0
_folder = None


@contextmanager
def ray_cluster():
    """A process can join one cluster, so fixtures that overlap share it."""
    global _users, _folder
    ray = pytest.importorskip("ray")
    if not _users:
        _folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # short, since sockets go in it
        # With no dashboard and no usage statistics, Ray's API server still asks cloud metadata addresses where
        # it is, so it is not started. Stating that there is no TPU prevents the only other such question.
        # The two monitors would only slow the start.
        unstarted = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
        with mock.patch.multiple("ray._private.node.Node", **unstarted):
            ray.init(
                address="local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
                object_store_memory=200 * 2**20, log_to_driver=False, _node_ip_address="127.0.0.1", _temp_dir=_folder,
            )  # fmt: skip
    _users += 1
    try:
        yield ray
    finally:
        _users -= 1
        if not _users:
            ray.shutdown()
            shutil.rmtree(_folder, ignore_errors=True)
