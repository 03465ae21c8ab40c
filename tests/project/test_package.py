"""The package as it is installed."""

import os
import subprocess
import sys
import tomllib
import zipfile

import replaydb
from support import ROOT, run_python


def test_using_a_store_imports_no_database_library(tmp_path):
    code = """
        with replaydb.open(sys.argv[1]) as db:
            buf = db.buffer("b")
            buf.add({"x": 1})
            buf.sample(1)
        print(sorted({"duckdb", "sqlalchemy", "alembic", "pyarrow", "typer"} & sys.modules.keys()))
    """
    assert run_python(code, tmp_path / "store.duckdb") == "[]\n"


def test_an_integration_is_imported_when_it_is_named():
    assert run_python("print(replaydb.stages.Collector.__name__, hasattr(replaydb, 'nothing'))") == "Collector False\n"


def test_the_version_is_the_distributions():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == replaydb.__version__


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True, timeout=120)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"replaydb"}
    assert (site / "replaydb/py.typed").exists()
    code = "import replaydb._tools.cli as c, replaydb._kernel.storage.migrate as m; print(m.MIGRATIONS); c.main()"
    demo = subprocess.run(
        [sys.executable, "-c", code, "demo", "--evaluations", "20"],
        cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True, timeout=120,
    )  # fmt: skip
    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.startswith(str(site / "replaydb/migrations")) and list(tmp_path.glob("*.duckdb"))
