"""A stand-in for Databricks' Unity Catalog, for MLflow's real client. It keeps the rules that Databricks documents."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

TOKEN = "dummy-token"


class Refused(Exception):
    """With a status and an error code."""


def require(condition, status=400, code="INVALID_PARAMETER_VALUE"):
    if not condition:
        raise Refused(status, code)


def found(table, key):
    require(key in table, 404, "RESOURCE_DOES_NOT_EXIST")
    return table[key]


class Catalog:
    def __init__(self):
        self.models, self.files, self.address = {}, {}, ""

    def about_models(self, call, given):
        name = given.get("name", "")
        if call == "GET search":  # one to a page
            at = int(given.get("page_token", 0))
            more = {"next_page_token": str(at + 1)} if at + 1 < len(self.models) else {}
            return {"registered_models": [{"name": one} for one in list(self.models)[at : at + 1]], **more}
        require(name.count(".") == 2)
        if call == "POST create":
            require(name not in self.models, 400, "RESOURCE_ALREADY_EXISTS")
            self.models[name] = {"aliases": {}, "versions": {}}
        model = found(self.models, name)
        if call == "GET alias":
            return shown(model["versions"][found(model["aliases"], given["alias"])])
        if call == "POST alias":
            model["aliases"][given["alias"]] = given["version"]
        elif call == "DELETE alias":
            del model["aliases"][given["alias"]]
        aliases = [{"alias": alias, "version": number} for alias, number in model["aliases"].items()]
        return {"registered_model": {"name": name, "aliases": aliases}}

    def about_versions(self, call, given):
        if call == "GET search":
            require(name := re.fullmatch(r"name ?= ?'([^']+)'", given.get("filter", "")))
            versions = found(self.models, name[1])["versions"].values()
            return {"model_versions": [one | {"tags": []} for one in reversed(versions)]}
        versions = found(self.models, given["name"])["versions"]
        if call == "POST create":
            given["version"] = str(len(versions) + 1)
            versions[given["version"]] = given | {"status": "PENDING_REGISTRATION", "tags": {}}
        version = found(versions, given["version"])
        for tag in [given] if call == "POST set-tag" else given.get("tags", []):
            text = tag.get("value", "")
            require(not set(tag["key"]) & set(".,-=/:") and len(text) <= 256 and text == text.strip())
            version["tags"][tag["key"]] = text
            require(len(version["tags"]) <= 50)
        if call == "POST generate-temporary-credentials":
            require("WRITE" not in given["operation"] or version["status"] != "READY")
            return {"credentials": {"storage_mode": "DEFAULT_STORAGE"}}
        if call == "DELETE delete-tag":
            del version["tags"][given["key"]]
        elif call == "POST finalize":
            version["status"] = "READY"
        elif call == "PATCH update":
            version["description"] = given["description"]
        return shown(version)

    def listing(self, folder):
        inside = {path[len(folder) :]: content for path, content in self.files.items() if path.startswith(folder)}
        require(inside, 404, "NOT_FOUND")
        sizes = {rest.partition("/")[0]: len(content) for rest, content in inside.items()}
        entries = [
            {"path": folder + name, "is_directory": name not in inside, "file_size": sizes[name]} for name in sizes
        ]
        return {"contents": entries}

    def answer(self, method, target, token, body):
        path = unquote(urlsplit(target).path)
        if path.startswith("/Models/"):  # a signed address
            return found(self.files, path) if method == "GET" else self.files.update({path: body}) or b""
        require(token == f"Bearer {TOKEN}", 401, "UNAUTHENTICATED")
        given = dict(parse_qsl(urlsplit(target).query)) | (json.loads(body or "{}") or {})
        if path.startswith("/api/2.0/fs/directories/"):
            return self.listing(path.removeprefix("/api/2.0/fs/directories").rstrip("/") + "/")
        if path.endswith(("/create-upload-url", "/create-download-url")):
            return {"url": self.address + quote(given["path"])}
        if path.endswith("-repository-enabled"):
            return {}
        kind, call = path.removeprefix("/api/2.0/mlflow/unity-catalog/").split("/")
        about = {"registered-models": self.about_models, "model-versions": self.about_versions}[kind]
        return about(f"{method} {call}", given)


def shown(version):
    return {"model_version": version | {"tags": [{"key": key, "value": text} for key, text in version["tags"].items()]}}


@contextlib.contextmanager
def running_catalog():
    catalog = Catalog()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            status, body = 200, self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                reply = catalog.answer(self.command, self.path, self.headers.get("Authorization"), body)
            except Refused as refusal:
                status, reply = refusal.args[0], {"error_code": refusal.args[1], "message": f"{self.path} {body[:300]}"}
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        catalog.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield catalog
        finally:
            server.shutdown()
