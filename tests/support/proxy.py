"""An HTTPS proxy on loopback, which hands requests to its servers in turn."""

import contextlib
import itertools
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextlib.contextmanager
def https_proxy(folder, urls):
    """Yields its URL, and a list of the servers that were asked."""
    key, certificate, turns, asked = folder / "key.pem", folder / "certificate.pem", itertools.cycle(urls), []
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = [
                *self.headers.items(),
                ("X-Forwarded-Proto", "https"),
                ("X-Forwarded-For", "192.0.2.1"),
            ]
            asked.append(url := next(turns))
            reply = upstream.handle_request(
                httpx.Request(self.command, url + self.path, headers=headers, content=body)
            )
            self.send_response_only(reply.status_code)
            for name, value in reply.headers.multi_items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.read())

        do_POST = do_GET

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with (
        httpx.HTTPTransport(verify=False) as upstream,
        ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server,
    ):
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"https://localhost:{server.server_port}", asked
        finally:
            server.shutdown()
