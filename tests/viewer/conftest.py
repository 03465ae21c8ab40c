"""The real command on stores that the examples make, and a real browser."""

import html
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest

from support import ROOT

# These keep Chromium from calling its maker.
FLAGS = """--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update
    --disable-sync"""
# A live run's pages wait 40 times as long as they took to draw, which on a slow machine would outlast any timeout.
UNPACED = "from replaydb._tools import cli; from replaydb._tools.viewer import runs; runs._SHARE = 1; cli.main()"


class Viewer:
    def __init__(self, process):
        self.process, self.address = process, process.stdout.readline().strip()
        parts = urlsplit(self.address)
        self.port, self.token = parts.port, parts.query.removeprefix("token=")

    def link(self, path, **given):
        return f"{path}?{urlencode(given | {'token': self.token})}"

    def url(self, path, **given):
        return f"http://127.0.0.1:{self.port}{self.link(path, **given)}"

    def ask(self, link, method="GET", **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request(method, link, headers=headers)
        return connection.getresponse()

    def get(self, path, **given):
        return self.follow(self.link(path, **given))

    def follow(self, link):
        """The page from its content on."""
        response = self.ask(html.unescape(link))
        assert response.status == 200
        return response.read().decode().partition("<main")[2]

    def error(self, path, **given):
        return html.unescape(" ".join(re.findall(r'role="alert">([^<]*)', self.get(path, **given))))


@pytest.fixture(scope="session")
def viewing():
    pytest.importorskip("waitress")
    pytest.importorskip("werkzeug")

    @contextmanager
    def start(*arguments, paced=True):
        program = ["-m", "replaydb"] if paced else ["-c", UNPACED]
        command = [sys.executable, *program, "ui", "--port", "0", *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield Viewer(process)
            finally:
                process.terminate()
                complaints = process.communicate(timeout=60)[1]
        assert "Traceback" not in complaints and process.returncode == 0, complaints

    return start


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    pytest.importorskip("gymnasium")
    pytest.importorskip("optuna")
    folder = tmp_path_factory.mktemp("examples")
    for script in (
        "viewer_tour.py --size 10",
        "map_elites.py --evaluations 700",
        "map_elites.py --evaluations 40 --path short.duckdb",
        "actors_learner.py --actors 1 --updates 20",
    ):
        name, *options = script.split()
        command = [sys.executable, ROOT / "scripts/examples" / name, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=200)
    return folder


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=60_000)
        yield driver.chromium.launch(executable_path=chromium, args=FLAGS.split())


@pytest.fixture
def page(browser):
    """At a laptop's size. It fails the test on any complaint of the browser's, or any request to another host."""
    page, problems = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.set_default_timeout(60_000)
    # A part rests for 100 times as long as it took to draw, before it is followed.
    page.add_init_script("Date.now = (now => () => 1000 * now())(Date.now)")
    page.on("pageerror", problems.append)
    # The viewer may be ended while a page is asking it for more.
    page.on("console", lambda message: "net::ERR_" in message.text or problems.append(message.text))
    page.on("request", lambda asked: asked.url.startswith("http://127.0.0.1:") or problems.append(asked.url))
    yield page
    page.close()
    assert problems == []
