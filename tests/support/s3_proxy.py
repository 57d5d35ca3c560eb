"""A proxy before a real server that counts and spoils requests, and a stand-in for OBS that is built on it."""

import contextlib
import datetime
import http.client
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from s3_server import BUCKET, DOMAIN, KEYS


class Seen(NamedTuple):
    method: str
    path: str
    headers: object
    sent: int
    connection: object

    @property
    def client(self):
        return self.headers["User-Agent"].partition("/")[0]


class Proxy(ThreadingHTTPServer):
    """`rule` gets each request, and gives None or one of the faults in `_relay`.

    It may also give an answer (a status, a body and maybe headers), or a function that rewrites the server's body.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.address = upstream.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.rule, self.requests, self.received = lambda _: None, [], []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.refuse_connections()

    def refuse_connections(self):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """Clients get killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _relay(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        self.server.requests.append(seen := Seen(self.command, self.path, self.headers, len(body), self.connection))
        fault = self.server.rule(seen)
        if fault == "freeze":
            self.server.closing.wait()
        if fault in ("drop the request", "freeze"):
            raise ConnectionError
        if isinstance(fault, tuple):
            status, content, *more = fault
            headers = ({"Content-Length": len(content), "x-amz-request-id": "42"} | dict(*more)).items()
            headers = [one for one in headers if one[1] is not None]
        else:
            body = _flipped(body) if fault == "flip a bit" else body
            with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                status, content = reply.status, reply.read()
            if callable(fault):
                content = fault(content)
            framing = ("transfer-encoding", "connection", "content-length")
            headers = [one for one in reply.getheaders() if one[0].lower() not in framing]
            stated = reply.getheader("Content-Length") if self.command == "HEAD" else None
            headers.append(("Content-Length", stated or len(content)))
        if fault == "drop the answer":
            raise ConnectionError
        self.server.received.append((self.path, len(content)))
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if fault == "cut the answer":
            self.wfile.write(content[: len(content) // 2])
            raise ConnectionError
        if self.command != "HEAD":
            is_object = self.command == "GET" and "?" not in self.path
            self.wfile.write(_flipped(content) if fault == "flip a bit" and is_object else content)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = _relay

    def do_CONNECT(self):
        self.send_response_only(200)
        self.end_headers()
        self.request = self.server.tls.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False


def hiding(text):
    """A rule that takes the keys with this text out of every listing."""

    def rewrite(listing):
        return re.sub(rb"<Contents>.*?</Contents>", lambda one: b"" if text.encode() in one[0] else one[0], listing)

    return lambda request: rewrite if "list-type" in request.path else None


def _flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1]) if content else content


class Obs(Proxy):
    """The rules in OBS's API reference, over HTTPS. Its host names resolve nowhere, so clients reach it as a proxy."""

    def __init__(self, upstream, folder):
        super().__init__(upstream)
        self.rule, self.broken_rules = self._enforce, []
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate := _write_certificate(folder / "obs.pem"))
        key, secret = KEYS.values()
        self.settings = {"OBS_ACCESS_KEY_ID": key, "OBS_SECRET_ACCESS_KEY": secret, "https_proxy": self.address}
        self.settings |= {"S3_ENDPOINT": DOMAIN, "S3_USE_HTTPS": "1", "AWS_CA_BUNDLE": str(certificate)}

    def _enforce(self, request):
        headers = request.headers
        is_framed = "aws-chunked" in headers.get("Content-Encoding", "") or "x-amz-trailer" in headers
        is_conditional = request.method == "PUT" and ("If-None-Match" in headers or "If-Match" in headers)
        for is_broken, status, code in (
            (headers["Host"] != f"{BUCKET}.{DOMAIN}", 403, "VirtualHostDomainRequired"),
            (is_framed or "STREAMING" in headers.get("x-amz-content-sha256", ""), 400, "XAmzContentSHA256Mismatch"),
            (request.path.endswith("?delete") and "Content-MD5" not in headers, 400, "MissingContentMD5"),
            ("//" in request.path.partition("?")[0], 400, "InvalidObjectName"),
            (is_conditional, 400, "UnsupportedHeader"),  # OBS would ignore it, which no test could see
        ):
            if is_broken:
                self.broken_rules.append(code)
                return status, f"<Error><Code>{code}</Code></Error>".encode()
        return None


def _write_certificate(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.DNSName(DOMAIN), x509.DNSName(f"*.{DOMAIN}")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(hosts, False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    return path
