"""Our signer against botocore's, and the reading of answers that MinIO never gives."""

import socket
import threading
import time

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from kfvision.storage.connections import ConnectionLost, Connections
from kfvision.storage.s3_service import Service
from kfvision.storage.s3_signature import Keys, signed


@pytest.mark.parametrize("token", ["", "a+token/="])
@pytest.mark.parametrize(
    ("method", "target", "headers"),
    [
        ("GET", "/?list-type=2&prefix=a%20b%2F", {}),
        ("GET", "/a/../%C3%A9%2B~.jpg", {"range": "bytes=0-9"}),
        ("POST", "/a?uploads=", {"x-amz-meta-upload": "1"}),
        ("PUT", "/a?partNumber=2&uploadId=x%3D", {"content-md5": "AAAA"}),
    ],
)
def test_signatures_are_botocores(method, target, headers, token):
    ours = signed(method, target, headers | {"host": "b.example.test"}, Keys("key", "secret", token), "eu-west-3")
    request = AWSRequest(method, f"https://b.example.test{target}", headers)
    request.context.update(timestamp=ours["x-amz-date"], has_streaming_input="content-md5" in headers)
    signer = S3SigV4Auth(Credentials("key", "secret", token), "s3", "eu-west-3")
    signer._modify_request_before_signing(request)
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    signer._inject_signature_to_request(request, signature)
    assert ours["authorization"] == request.headers["Authorization"]


def test_a_profile_gives_keys_region_and_server(tmp_path, monkeypatch):
    settings = "region=eu-west-3\naws_access_key_id=k\naws_secret_access_key=s\n"
    (tmp_path / "config").write_text(f"[default]\n{settings}[profile own]\n{settings}endpoint_url=http://a.test:9\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    service = Service("s3")
    assert service.url_of("pets", service.region) == "https://pets.s3.eu-west-3.amazonaws.com"
    assert service.credentials("") == ("k", "s", "")
    monkeypatch.setenv("AWS_PROFILE", "own")
    assert Service("s3").url_of("pets", "eu-west-3") == "http://a.test:9/pets"


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([b"HTTP/1.1 200 OK\r\nTransfer-Enc", b"oding: chunked\r\n\r\n2\r\nab\r\n", b"1\r\nc\r\n0\r\n\r\n"], b"abc"),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc"], b"abc"),
        ([b"HTTP/1.0 200 OK\r\n\r\nab", b"c"], b"abc"),
        ([b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n"], None),
        ([b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nab"], None),
        ([b"SSH-2.0-OpenSSH\r\n"], None),
    ],
)
def test_an_answer_is_read_whole_or_not_at_all(pieces, expected):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(4096)
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        http = Connections(f"http://127.0.0.1:{server.getsockname()[1]}", None)
        if expected:
            assert http.exchange("GET", "/", {}, b"")[::2] == (200, expected)
        else:
            with pytest.raises(ConnectionLost):
                http.exchange("GET", "/", {}, b"")
