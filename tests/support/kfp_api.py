"""A stand-in for KFP's API server. Requests must fit KFP's Swagger file and protobuf schemas, with no unknown field."""

import contextlib
import email
import json
import re
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import yaml
from google.protobuf.json_format import ParseDict, ParseError
from kfp.kubernetes.kubernetes_executor_config_pb2 import KubernetesExecutorConfig
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineDeploymentConfig, PipelineSpec, PlatformSpec

from helpers import SHARED_CRDS

_TYPES = {"string": str, "boolean": bool, "integer": int, "number": int | float, "array": list, "object": dict}


class Invalid(Exception):
    pass


def check_documents(pipeline, platform):
    try:
        ParseDict(pipeline, PipelineSpec())
        ParseDict(platform, PlatformSpec())
        for executor in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
            ParseDict(executor, KubernetesExecutorConfig())
        for executor in pipeline["deploymentSpec"]["executors"].values():
            ParseDict(executor, PipelineDeploymentConfig.ExecutorSpec())
    except ParseError as error:
        raise Invalid(str(error)) from error
    return pipeline, platform


def check_parameters(pipeline, values):
    """As the server's validatePipelineJobInputs does."""
    declared = pipeline["root"]["inputDefinitions"]["parameters"]
    for name in values.keys() | declared.keys():
        if name not in declared or (name not in values and "defaultValue" not in declared[name]):
            raise Invalid(f"parameter {name} is unknown or missing")
        wanted = (str,) if declared[name]["parameterType"] == "STRING" else (int, float)
        if name in values and type(values[name]) not in wanted:
            raise Invalid(f"input parameter {name} requires type {declared[name]['parameterType']}")


class KfpApi:
    def __init__(self, execute=lambda pipeline, platform, values: True, token=None, version="2.17.0", has_pages=True):
        """With a token it has several users. `execute` runs in a thread, and tells whether the run succeeded."""
        self._swagger = json.loads((SHARED_CRDS / "kfp_api_single_file.swagger.json").read_text())
        self._execute, self._token, self._version, self._has_pages = execute, token, version, has_pages
        self._release = (2, 15) if version == "unknown" else tuple(map(int, version.split(".")[:2]))
        self.experiments, self.pipelines, self.versions, self.runs, self.documents = [], [], [], [], {}
        self.schedules = []

    @contextlib.contextmanager
    def serving(self, host="127.0.0.1", port=0):
        api = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                try:
                    status, body = api.handle(self)
                except Invalid as error:
                    status, body = 400, {"error_message" if "/upload" in self.path else "message": str(error)}
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            do_GET = do_POST = do_DELETE = answer

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer((host, port), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            self.address = f"http://{host}:{server.server_port}"
            yield self
            server.shutdown()

    def handle(self, request):
        url, content = urlsplit(request.path), request.rfile.read(int(request.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query))
        found = [
            (methods[request.command.lower()], match.groupdict())
            for path, methods in self._swagger["paths"].items()
            if (match := re.fullmatch(re.sub(r"\{(?:\w+\.)?(\w+)\}", r"(?P<\1>[^/:]+)", path), url.path))
            and request.command.lower() in methods
        ]
        if not found:
            return 404, {"message": "Not Found"}
        operation, in_path = found[0]
        name = operation["operationId"].rpartition("_")[2]
        if name == "GetHealthz":
            tag = "apiServerTagName" if self._has_pages else "tag_name"  # the UI's server answers this by itself
            return 200, {"multi_user": self._token is not None, tag: self._version}
        if self._token and request.headers.get("Authorization") != f"Bearer {self._token}":
            if name.startswith("Upload"):
                raise Invalid("Failed to create a pipeline due to authorization error")
            return 401, {"message": "Unauthenticated"}
        if unknown := query.keys() - {one["name"] for one in operation.get("parameters", ())}:
            raise Invalid(f"unknown query parameters {unknown}")
        body = None
        for parameter in operation.get("parameters", ()):
            if parameter["in"] == "body":
                self._check(body := json.loads(content), parameter["schema"], "body")
            elif parameter["in"] == "formData":
                form = email.message_from_bytes(
                    f"Content-Type: {request.headers['Content-Type']}\n\n".encode() + content
                )
                body = check_documents(*yaml.safe_load_all(form.get_payload()[0].get_payload(decode=True)))
                if "POLICY_" in str(body) and self._release < (2, 18):
                    raise Invalid('unknown field "policy"')
        return 200, getattr(self, name)(query | in_path, body) or {}

    def _check(self, value, schema, where):
        if "$ref" in schema:
            schema = self._swagger["definitions"][schema["$ref"].rpartition("/")[2]]
        if schema.get("format") == "int64" and type(value) is int:  # protobuf's JSON takes it with or without quotes
            return
        if not isinstance(value, _TYPES.get(schema.get("type"), object)) or value not in schema.get("enum", [value]):
            raise Invalid(f"{where} is no {schema['type']}")
        for key in value if "properties" in schema else ():
            if key not in schema["properties"]:
                raise Invalid(f"{where}.{key} is unknown")
            self._check(value[key], schema["properties"][key], f"{where}.{key}")

    def _named(self, items, query):
        if self._token and not query.get("namespace"):
            raise Invalid("a namespace is required in multi-user mode")
        wanted = [one["stringValue"] for one in json.loads(query.get("filter", "{}")).get("predicates", ())]
        # With one user, the server passes over the namespace that the SDK fills in.
        mine = [item for item in items if not self._token or item.get("namespace") == query.get("namespace")]
        return [item for item in mine if wanted in ([], [item["display_name"]])] or None

    def _add(self, items, id_key, item):
        items.append(item | {id_key: str(uuid.uuid4())})
        return items[-1]

    def ListExperiments(self, query, _):
        return {"experiments": self._named(self.experiments, query)}

    def CreateExperiment(self, _, body):
        return self._add(self.experiments, "experiment_id", body | {"namespace": body.get("namespace") or None})

    def ListPipelines(self, query, _):
        return {"pipelines": self._named(self.pipelines, query)}

    def UploadPipeline(self, query, documents):
        made = self._add(
            self.pipelines, "pipeline_id", {"display_name": query["name"], "namespace": query.get("namespace")}
        )
        self.UploadPipelineVersion({"name": query["name"], "pipelineid": made["pipeline_id"]}, documents)
        return made

    def UploadPipelineVersion(self, query, documents):
        version = {"display_name": query["name"], "pipeline_id": query["pipelineid"]}
        if any(version.items() <= one.items() for one in self.versions):
            raise Invalid("that version exists")
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        made = self._add(self.versions, "pipeline_version_id", version | {"created_at": now})
        self.documents[made["pipeline_version_id"]] = documents
        return made

    def ListPipelineVersions(self, query, _):
        versions = [one for one in self.versions if one["pipeline_id"] == query["pipeline_id"]]
        # KFP breaks a tie by the random id. Here the older one always comes first.
        versions.sort(key=lambda one: one["created_at"], reverse=query.get("sort_by") == "created_at desc")
        return {"pipeline_versions": versions}

    def _checked(self, body):
        if reference := body.get("pipeline_version_reference"):
            documents = self.documents[reference["pipeline_version_id"]]
        else:
            documents = check_documents(body["pipeline_spec"]["pipeline_spec"], body["pipeline_spec"]["platform_spec"])
        if "securityContext" in str(documents[1]) and self._release < (2, 16):
            raise Invalid('failed to unmarshal kubernetes config: unknown field "securityContext"')
        check_parameters(documents[0], values := body["runtime_config"].get("parameters", {}))
        return documents, values

    def CreateRecurringRun(self, _, body):
        self._checked(body)
        (experiment,) = (one for one in self.experiments if one["experiment_id"] == body["experiment_id"])
        added = {"namespace": experiment["namespace"], "created_at": "2026-01-01T00:00:00Z"}
        return self._add(self.schedules, "recurring_run_id", body | added)

    def ListRecurringRuns(self, query, _):
        """One on a page."""
        found, at = self._named(self.schedules, query) or [], int(query.get("page_token") or 0)
        return {"recurringRuns": found[at : at + 1], "next_page_token": str(at + 1) if found[at + 1 :] else None}

    def _schedule(self, query):
        return next(one for one in self.schedules if one["recurring_run_id"] == query["recurring_run_id"])

    def DeleteRecurringRun(self, query, _):
        self.schedules.remove(self._schedule(query))
        if self._release < (2, 16) or query.get("propagation_policy") != "ORPHAN":
            self.runs = [run for run in self.runs if run.get("recurring_run_id") != query["recurring_run_id"]]

    def ListRuns(self, query, _):
        (wanted,) = json.loads(query["filter"])["predicates"]
        return {"runs": [run for run in self.runs if run.get(wanted["key"]) == wanted["stringValue"]]}

    def DisableRecurringRun(self, query, _):
        self._schedule(query)["mode"] = "DISABLE"

    def EnableRecurringRun(self, query, _):
        self._schedule(query)["mode"] = "ENABLE"

    def CreateRun(self, _, body):
        documents, values = self._checked(body)
        run = self._add(self.runs, "run_id", body | {"state": "RUNNING", "created_at": "2026-01-01T00:00:00Z"})

        def execute():
            has_succeeded = False
            try:
                has_succeeded = self._execute(*documents, values)
            finally:
                # Argo's nodes, as KFP lists them after the train step has failed.
                nodes = [] if has_succeeded else ["root", "exit-handler-1(0)", "train", "train(0)", "executor(0)"]
                run["run_details"] = {"task_details": [{"display_name": one, "state": "FAILED"} for one in nodes]}
                run["state"] = "SUCCEEDED" if has_succeeded else "FAILED"

        threading.Thread(target=execute, daemon=True).start()
        return run | {"finished_at": run["created_at"]}

    def GetRun(self, query, _):
        return next(run for run in self.runs if run["run_id"] == query["run_id"]) | {
            "finished_at": "2026-01-01T00:00:00Z"
        }
