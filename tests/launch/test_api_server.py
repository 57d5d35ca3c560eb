"""Requests to Kubernetes, against a server on loopback that gives the answers of each test."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from kfvision.errors import Unavailable
from kfvision.launch.kubernetes import api_server
from kfvision.launch.kubernetes.api_server import PODS, Api, Refused


@pytest.fixture
def server(tmp_path, monkeypatch):
    requests, answers = [], []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(SimpleNamespace(line=f"{self.command} {self.path}", headers=self.headers, body=body))
            status, content = answers.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        do_GET = do_POST = do_PATCH = do_DELETE = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{http.server_port}"}}],
            "users": [{"name": "u", "user": {"token": "dummy"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
            "current-context": "x",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setattr(api_server, "_BACKOFF_S", 0)
        yield SimpleNamespace(requests=requests, answers=answers, http=http)
        http.shutdown()


def test_a_request_has_the_token_the_account_its_query_and_its_body(server):
    server.answers += [(200, {"items": []}), (200, {}), (200, {})]
    api = Api(as_account="steps")
    assert api.list(PODS, labelSelector="a=b c") == []
    api.patch(PODS, "w-0", {"spec": {}})
    api.delete(PODS, {"metadata": {"name": "w-0", "uid": "7"}})
    listed, patched, deleted = server.requests
    assert listed.line == "GET /api/v1/namespaces/team/pods?labelSelector=a%3Db+c"
    assert listed.headers["Authorization"] == "Bearer dummy"
    assert listed.headers["Impersonate-User"] == "system:serviceaccount:team:steps"
    assert (patched.headers["Content-Type"], patched.body) == ("application/merge-patch+json", b'{"spec": {}}')
    assert json.loads(deleted.body)["preconditions"] == {"uid": "7"}


def test_a_busy_server_is_tried_again_and_a_refusal_is_not(server):
    server.answers += [(503, {}), (429, {}), (201, {"made": 1}), (404, {}), (403, {"message": "no right"})]
    assert Api().create(PODS, {"kind": "Pod"}) == {"made": 1} and Api().get(PODS, "w-0") is None
    with pytest.raises(Refused, match=r"no right\. .*rbac\.serviceAccounts"):
        Api().get(PODS, "w-0")
    assert [request.body for request in server.requests] == [b'{"kind": "Pod"}'] * 3 + [b""] * 2


def test_a_server_that_keeps_failing_or_is_gone_is_unavailable(server):
    server.answers += [(500, {"message": "etcd is down"})] * 4
    with pytest.raises(Unavailable, match="etcd is down"):
        Api().get(PODS, "w-0")
    server.http.shutdown()
    server.http.server_close()
    with pytest.raises(Unavailable, match="refused"):
        Api().get(PODS, "w-0")
