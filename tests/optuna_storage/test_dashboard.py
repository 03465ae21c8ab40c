"""optuna-dashboard, started as the manual says."""

import json
import socket
import urllib.request

import pytest

from optuna_storage.objectives import seeded
from support import eventually

pytest.importorskip("optuna_dashboard")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_dashboard_follows_a_live_study(storage, shared_path, spawn):
    study = seeded(storage, trials=8)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = """
        import optuna_dashboard
        optuna_dashboard.run_server(replaydb.optuna.Storage(sys.argv[1]), host="127.0.0.1", port=int(sys.argv[2]))
    """
    spawn(code, shared_path, port)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route):
        try:
            with direct.open(f"http://127.0.0.1:{port}/api/{route}", timeout=30) as reply:
                return json.load(reply)
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise

    (listed,) = eventually(lambda: get("studies"), 60)["study_summaries"]
    route = f"studies/{listed['study_id']}"
    assert listed["study_name"] == "s"
    assert [trial["number"] for trial in get(route)["best_trials"]] == [study.best_trial.number]
    study.tell(study.ask(), -1.0)
    shown = eventually(lambda: (detail := get(route))["trials"][8]["state"] == "Complete" and detail)
    assert [trial["trial_id"] for trial in shown["trials"]] == [trial._trial_id for trial in study.trials]
