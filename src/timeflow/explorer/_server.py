"""Serve a session's page to its user, and to nobody else."""

import asyncio
import html
import secrets
from concurrent.futures import Future
from functools import partial
from threading import Thread
from typing import Any

from anndata import AnnData

try:
    from bokeh.application import Application
    from bokeh.application.handlers import FunctionHandler
    from bokeh.resources import Resources
    from bokeh.server.tornado import BokehTornado
except ModuleNotFoundError:
    raise ImportError(
        'The explorer needs Bokeh. Install it with: pip install "sc-timeflow[explore]", or in a clone with: '
        'pip install ".[explore]"'
    ) from None
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPServerRequest
from tornado.ioloop import IOLoop
from tornado.netutil import bind_sockets
from tornado.web import ErrorHandler

import timeflow as tf
from timeflow.explorer._page import Page
from timeflow.explorer._session import Session

_LOOPBACK = "127.0.0.1"


class _Guarded(BokehTornado):
    """Answers only requests with the token, for a name of this machine, and from its own page."""

    def __init__(self, session: Session, token: str) -> None:
        page = Application(FunctionHandler(partial(Page, session), trap_exceptions=False))
        # Origins are checked below, for any port, so that a tunnel may have another.
        super().__init__(page, extra_websocket_origins=["*"], log_function=lambda _: None)
        self._token = token.encode()

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> Any:
        own_origin = f"http://{request.host}"
        if (
            secrets.compare_digest(request.query_arguments.get("token", [b""])[0], self._token)
            and request.host_name in (_LOOPBACK, "localhost")
            and request.headers.get("Origin", own_origin) == own_origin
            and request.path in ("/", "/ws")
        ):
            return super().find_handler(request, **options)
        return self.get_handler_delegate(request, ErrorHandler, {"status_code": 403})

    def resources(self, absolute_url: str | bool | None = None) -> Resources:
        """Put all scripts into the page, which then fetches nothing."""
        return Resources(mode="inline", components=["bokeh", "bokeh-widgets"])


class Explorer:
    """A running explorer, from :func:`timeflow.explore`. In a notebook it shows as its page."""

    def __init__(self, session: Session, port: int = 0) -> None:
        try:
            sockets = bind_sockets(port, _LOOPBACK)
        except (OSError, OverflowError) as error:
            raise OSError(f"The port {port} cannot be used: {error}. Choose another port=.") from None
        token, self._session = secrets.token_urlsafe(), session
        self.url = f"http://{_LOOPBACK}:{sockets[0].getsockname()[1]}/?token={token}"
        """The page's address. Whoever has it and is on this machine can see the cells."""
        self._closed: Future[None] = Future()
        self._thread = Thread(target=asyncio.run, args=[self._serve(sockets, token)], daemon=True)
        self._thread.start()

    async def _serve(self, sockets: list[Any], token: str) -> None:
        application = _Guarded(self._session, token)
        application.initialize(IOLoop.current())
        server = HTTPServer(application)
        server.add_sockets(sockets)
        application.start()
        await asyncio.wrap_future(self._closed)
        server.stop()
        for connection in list(application._clients):
            connection._socket.close()
        if hasattr(application, "stop_async"):  # From Bokeh 3.10 on.
            await application.stop_async()
        else:
            application.stop()
        await server.close_all_connections()

    @property
    def adata(self) -> AnnData:
        """A copy of the cells as the page shows them, once the work on the last change is done."""
        return self._session.settled().adata.copy()

    @property
    def recipe(self) -> tf.Recipe:
        """The choices so far, for :func:`timeflow.run`."""
        return self._session.settled().analysis.completed

    def close(self) -> None:
        """Stop serving the page. `adata` and `recipe` stay."""
        if not self._closed.done():
            self._closed.set_result(None)
        self._thread.join()
        self._session.close()

    def _repr_html_(self) -> str:
        return (
            f'<a href="{html.escape(self.url)}" target="_blank">Open the explorer in a tab of its own</a>'
            f'<iframe src="{html.escape(self.url)}" style="width: 100%; height: 720px; border: 0"></iframe>'
        )
