"""Who may ask, and how a page is sent: at once with a note that it is still working, and then part by part."""

import base64
import hashlib
import hmac
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from importlib import resources
from typing import Any

from markupsafe import Markup

from replaydb import Error
from replaydb._core.extras import needs_extra
from replaydb._tools.viewer import episodes, groups, overview, results, rows, sql
from replaydb._tools.viewer.runs import WatchedRuns
from replaydb._tools.viewer.values import html, visible
from replaydb._tools.viewer.visit import PagePart, Visit, WebPage
from replaydb.dbapi import Connection

with needs_extra("ui", "waitress", "werkzeug", user="replaydb ui"):
    from waitress.server import create_server
    from werkzeug import Request, Response

_PAGES: dict[str, Callable[[Visit], WebPage]] = {
    "/": overview.runs,
    "/run": overview.run,
    "/collection": overview.collection,
    "/compare": overview.compare,
    "/rows": rows.rows,
    "/row": rows.row,
    "/results": results.results,
    "/result": results.result,
    "/attempts": results.attempts,
    "/trials": results.trials,
    "/trial": results.trial,
    "/episodes": episodes.episodes,
    "/episode": episodes.episode,
    "/steps": groups.steps,
    "/groups": groups.groups,
    "/group": groups.group,
    "/sql": sql.page,
}
# With any port, since a tunnel may lead here from another.
_HOSTS = ("127.0.0.1", "localhost", "[::1]")

_log = logging.getLogger(__name__)


def _asset(package: str, name: str) -> str:
    return (resources.files(f"replaydb._tools.{package}") / "templates" / name).read_text("utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE, _SCRIPT = _asset("report", "style.css") + _asset("viewer", "viewer.css"), _asset("viewer", "viewer.js")
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_allowed(_STYLE)}; script-src {_allowed(_SCRIPT)}; img-src data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


class Viewer:
    """A WSGI application. The token is in every address: a cookie would go to every user's port on this host."""

    def __init__(self, connection: Connection, token: str) -> None:
        self._runs, self._token = WatchedRuns(connection), token

    def start(self, listener: socket.socket) -> None:
        """It answers in the background for as long as the process lasts."""
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        # The lookahead lets a page that is waiting its turn notice that its reader has gone.
        server = create_server(self, sockets=[listener], threads=16, channel_request_lookahead=1, ident="")
        threading.Thread(target=server.run, name="replaydb-ui", daemon=True).start()

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        response = self._respond(Request(environ))
        response.headers.update(_HEADERS)
        return response(environ, start_response)

    def _respond(self, request: Request) -> Response:
        host, _, port = request.headers.get("Host", "").lower().rpartition(":")
        if (host if port.isdigit() else request.headers.get("Host")) not in _HOSTS:
            return Response("The viewer answers only as 127.0.0.1 or localhost. From afar, use ssh -L.\n", 403)
        if not hmac.compare_digest(request.args.get("token", "").encode(), self._token.encode()):
            return Response("The token is missing or out of date. Open the address that replaydb ui printed.\n", 403)
        if request.method not in ("GET", "HEAD"):
            return Response("The viewer only reads.\n", 405, {"Allow": "GET, HEAD"})
        visit = Visit(self._runs, self._token, request.path, request.args.to_dict())
        if request.path == "/sql.csv":
            try:
                lines = sql.csv(visit)
            except Error as error:
                return Response(f"{error}\n", 400)
            return Response(lines, 200, {"Content-Disposition": "attachment; filename=result.csv"}, "text/csv")
        if request.path not in _PAGES:
            return Response("There is no such page. Open the address that replaydb ui printed.\n", 404)
        sending = _Sending(visit, request)
        if sending.is_needless():
            return Response(status=204)
        return Response((piece.encode(errors="replace") for piece in sending.pieces()), mimetype="text/html")


class _Sending:
    """A page that follows its run asks for itself again, with the state that it shows and the parts that it keeps."""

    def __init__(self, visit: Visit, request: Request) -> None:
        self._visit, self._pace = visit, visit.runs.pace
        self._followed, self._kept = request.headers.get("Follow"), request.headers.get("Keep", "").split()
        self._is_urgent = "now" in request.args and self._followed is None
        self._has_gone: Callable[[], bool] = request.environ.get("waitress.client_disconnected", bool)
        try:
            states = [run.state for run in ([visit.run] if visit.text("run") else visit.runs.every())]
        except Error:  # which the page will show
            states = []
        self._is_live = "live" in states
        self._state = "live" if self._is_live else hashlib.sha256(repr(states).encode()).hexdigest()[:16]

    def is_needless(self) -> bool:
        if self._is_live:
            return self._followed is not None and self._pace.wait(following=True) > 0
        return self._followed == self._state

    def pieces(self) -> Iterator[str]:
        visit = self._visit
        yield html.start(overview.title(visit), overview.trail(visit), visit.link("/sql", name=None), Markup(_STYLE))
        yield html.open_main(self._state, Markup(_SCRIPT))
        page = WebPage("", {})

        def heading() -> Markup:
            nonlocal page
            overview.check_kind(visit)
            page = _PAGES[visit.path](visit)
            return html.heading(page.title, page.remark, overview.tabs(visit), page.tab)

        yield from self._part("heading", PagePart(heading, paced=visit.path != "/sql"))
        for name, part in page.parts.items():
            if self._has_gone():
                return
            yield from [html.kept(name)] if name in self._kept else self._part(name, part)
        yield html.end()

    def _part(self, name: str, part: PagePart) -> Iterator[str]:
        is_paced, following = self._is_live and part.paced and not self._is_urgent, self._followed is not None
        if is_paced:
            if (wait := self._pace.wait(following=following)) > 0.5 and not following:
                yield html.waiting(round(wait), self._visit.changed(now=1))
            while wait := self._pace.wait(following=following):
                if self._has_gone():
                    return
                time.sleep(min(wait, 0.2))
        started = time.monotonic()
        with self._pace.charging() if is_paced else nullcontext():
            try:
                drawn = part.draw()
            except Error as error:
                drawn = html.failure(visible(str(error)))
            except Exception:  # the status has been sent, and the other parts may be of use
                _log.exception("Could not draw %s of %s", name, self._visit.path)
                drawn = html.failure("This part could not be drawn, through a fault in replaydb. See its terminal.")
        yield html.part(name, drawn, time.monotonic() - started, part.follows)
