"""The coordinator's one open port, which passes on the sites' requests and no others.

Flower's SuperLink serves its sites and its controls on one port, and the controls ask for no
key. Whoever reached them could register a node, or run their own code at every site. So the
SuperLink listens on loopback, behind this.
"""

import re
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from eyelib.deployment.keys import CERTIFICATE, LOOPBACK, SERVER_KEY
from eyelib.deployment.study import CA
from eyelib.errors import EyelibError

FOR_SITES = re.compile(r"/v1/fleet/[a-z-]+")
MAX_BYTES = 64_000_000  # Flower sends weights in much smaller pieces
PATIENCE = 120  # seconds, for a connection that says nothing


@contextmanager
def open_gate(folder: Path, host: str, port: int, link_port: int) -> Iterator[None]:
    """Serve TLS at `host` and `port`, with the certificate in the coordinator's `folder`."""
    outward = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    outward.load_cert_chain(folder / CERTIFICATE, folder / SERVER_KEY)
    inward = ssl.create_default_context(cafile=folder / CA)

    class Relay(BaseHTTPRequestHandler):
        timeout = PATIENCE

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "0")
            if not (FOR_SITES.fullmatch(self.path) and length.isdecimal()):
                return self.send_error(HTTPStatus.FORBIDDEN)
            if int(length) > MAX_BYTES or "Transfer-Encoding" in self.headers:
                return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            body = self.rfile.read(int(length))
            try:
                with closing(HTTPSConnection(LOOPBACK, link_port, context=inward)) as link:
                    link.request("POST", self.path, body, dict(self.headers))
                    reply = link.getresponse()
                    content = reply.read()
            except (OSError, HTTPException):
                return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)
            return None

        def log_message(self, format: str, *arguments: object) -> None:
            """Sites ask every few seconds."""

    class Gate(ThreadingHTTPServer):
        request_queue_size = 128  # each site fetches its weights over several connections

        def handle_error(self, request: object, client_address: object) -> None:
            """A broken connection is the other side's to report."""

    try:
        server = Gate((host, port), Relay)
    except (OSError, OverflowError) as error:
        raise EyelibError(
            f"Can't listen on {host}:{port} ({error}). Free that port, or give `--listen` an "
            "address of this machine."
        ) from error
    # Debian and Ubuntu give a machine's own name a loopback address, which no site could reach.
    if str(server.server_address[0]).startswith("127.") and not re.match(r"127\.|localhost$", host):
        server.server_close()
        raise EyelibError(f"Here, {host} means loopback. Give `--listen` this machine's address.")
    # Each handshake waits for its own thread, so that a slow caller can't hold the others up.
    server.socket = outward.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
