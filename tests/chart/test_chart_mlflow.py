"""The chart's MLflow server: its login, its volume and its backups, with the real helm and the real MLflow."""

import gzip
import io
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import threading
from contextlib import closing

import pytest
import requests
from mlflow import MlflowClient

from chart_mlflow import (
    PASSWORD,
    SERVER,
    USERNAME,
    charts_server,
    container_of,
    secret,
    server_command,
    values_of,
    variables_of,
)
from helm import CHART, helm, rendered, settings_of
from helpers import free_port, kfvision, read_files, serving, tiny_task, wait_for, write_files
from kfvision.errors import InputError, KfvisionError
from kfvision.launch.kubernetes.doctor import run_checks
from kfvision.registry.client import connect_to
from kfvision.registry.database import empty_database, sqlite_uri
from kfvision.registry.server_volume import Volume, copy_databases, stage_backup, write_backup
from kfvision.steps.snapshot import snapshot

pytestmark = pytest.mark.tools

OWN_LOGIN = {"mlflow": {"existingSecret": "ours", "server": {"enabled": True}}}
API = "/api/2.0/mlflow"


def with_login(username, password):
    return rendered(OWN_LOGIN) | {("Secret", "ours"): secret(**{USERNAME: username, PASSWORD: password})}


def client_of(server, patch):
    for name, value in ({"MLFLOW_TRACKING_URI": server.address} | getattr(server, "login", {})).items():
        patch.setenv(name, value)
    return MlflowClient(server.address, server.address)


def add_champion(client, name):
    run = client.create_run(client.create_experiment(name)).info
    client.log_metric(run.run_id, "top1", 0.5)
    client.log_text(run.run_id, f"weights of {name}", "model/weights.txt")
    client.create_registered_model(name)
    version = client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id, {"of": name})
    client.set_registered_model_alias(name, "champion", version.version)


def check_champion(client, name, scratch):
    version = client.get_model_version_by_alias(name, "champion")
    assert version.tags == {"of": name} and client.get_run(version.run_id).data.metrics == {"top1": 0.5}
    client.download_artifacts(version.run_id, "model", str(scratch))
    assert (scratch / "model/weights.txt").read_text() == f"weights of {name}"


def status_for(server, auth):
    return requests.get(f"{server.address}{API}/registered-models/search", auth=auth).status_code


def in_pod(volume, *words, status=0, **keywords):
    command = [sys.executable, "-m", "kfvision.registry.server", f"--volume={volume}", *words]
    done = subprocess.run(command, capture_output=True, **keywords)
    assert done.returncode == status, done.stderr
    return done


def query(database, statement):
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_the_password_is_only_in_the_secret_and_steps_are_told_where():
    text = helm("install", "kfvision", CHART, "--dry-run=client", values=SERVER)
    (encoded,) = re.findall(rf'"{PASSWORD}":"([^"]+)"', text)
    password = values_of({"data": {PASSWORD: encoded}})[PASSWORD]
    assert len(password) == 32 and password not in text and text.count(encoded) == 1
    assert "kubectl get secret kfvision-mlflow" in text
    for values, name in (SERVER, "kfvision-mlflow"), (OWN_LOGIN, "ours"):
        objects = rendered(values)
        assert (("Secret", "kfvision-mlflow") in objects) == (values is SERVER)
        for variables in settings_of(objects).env, container_of(objects)["env"]:
            (source,) = (variable["valueFrom"] for variable in variables if variable["name"] == PASSWORD)
            assert source["secretKeyRef"]["name"] == name
        assert "MLFLOW" not in str(settings_of(objects).pod_template)


def test_a_new_password_restarts_the_server(tmp_path):
    objects, other = rendered(SERVER), rendered(SERVER)
    assert objects["Deployment", "kfvision-mlflow"] != other["Deployment", "kfvision-mlflow"]

    objects = with_login("me", 'it\'s $(a) "long" * one\n')
    command = [
        word.replace("/login", str(tmp_path)) for word in container_of(objects)["livenessProbe"]["exec"]["command"]
    ]

    def is_alive(**mounted):
        write_files(tmp_path, {key: value.encode() for key, value in mounted.items()})
        done = subprocess.run(command, env=os.environ | variables_of(objects), capture_output=True, text=True)
        assert "long" not in done.stdout + done.stderr
        return done.returncode == 0

    login = values_of(objects["Secret", "ours"])
    assert is_alive() and is_alive(**login)  # without its Secret, it could not start again
    assert not is_alive(**login | {PASSWORD: "another long one"}) and not is_alive(**login | {USERNAME: "you"})


@pytest.mark.parametrize(
    ("login", "key"), [(("me", "2short"), PASSWORD), (("me", "password1234"), PASSWORD), (("", "x" * 12), USERNAME)]
)
def test_no_server_starts_with_a_login_that_cannot_work(tmp_path, login, key):
    objects = with_login(*login)
    command = server_command(objects, tmp_path, free_port())
    done = subprocess.run(command, env=os.environ | variables_of(objects), capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and key in done.stderr and login[1] not in done.stderr and not read_files(tmp_path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """On a volume that a server without a login has written, as the chart of kfvision 0.1.0 ran it."""
    volume, log, port = tmp_path_factory.mktemp("volume"), tmp_path_factory.mktemp("log") / "log", free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += [
        "--backend-store-uri",
        sqlite_uri(volume / "mlflow.db"),
        "--artifacts-destination",
        volume / "artifacts",
    ]
    settings = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(command, port, "/health", env=settings) as former, pytest.MonkeyPatch.context() as patch:
        add_champion(client_of(former, patch), "pets")
    with log.open("w") as file, charts_server(volume, stdout=file, stderr=file) as server:
        server.volume = volume
        yield server
    assert "/health" in log.read_text() and server.login[PASSWORD] not in log.read_text()


def test_what_was_stored_before_the_login_opens_with_it(server, monkeypatch, tmp_path):
    client = client_of(server, monkeypatch)
    check_champion(client, "pets", tmp_path)
    add_champion(client, "birds")
    check_champion(client, "birds", tmp_path)
    assert not (server.volume / "backups").exists()  # there was nothing to upgrade


def test_nothing_is_read_or_written_without_the_login(server, monkeypatch):
    version = client_of(server, monkeypatch).get_model_version_by_alias("pets", "champion")
    file = f"mlflow-artifacts/artifacts{version.source.removeprefix('mlflow-artifacts:')}/weights.txt"
    reads = [f"/api/2.0/{file}", f"/ajax-api/2.0/{file}", f"{API}/registered-models/get?name=pets", "/"]
    reads += [f"/get-artifact?run_id={version.run_id}&path=model/weights.txt"]
    reads += ["/model-versions/get-artifact?name=pets&version=1&path=weights.txt"]
    assert {requests.get(server.address + path, auth=server.auth).status_code for path in reads} == {200}
    writes = [("PUT", f"/api/2.0/{file}"), ("DELETE", f"/api/2.0/{file}"), ("POST", "/graphql")]
    writes += [
        ("POST", f"{API}/{path}") for path in ("registered-models/alias", "model-versions/create", "users/create")
    ]
    before = read_files(server.volume)
    for auth in None, (server.auth[0], "a wrong password"), ("admin", "password1234"):
        for method, path in [*(("GET", path) for path in reads), *writes]:
            body = None if method == "GET" else {"name": "pets", "alias": "other", "version": "1"}
            assert requests.request(method, server.address + path, json=body, auth=auth).status_code == 401, path
    assert read_files(server.volume) == before


@pytest.mark.parametrize(("password", "cause"), [("", "asks for a login"), ("a wrong password", "refuses the login")])
def test_a_missing_or_wrong_login_gets_one_message(server, monkeypatch, shapes, tmp_path, password, cause):
    client = client_of(server, monkeypatch)
    run_id = client.create_run("0").info.run_id
    client.list_artifacts(run_id)  # the client remembers where they are, so its next request is the transfer
    monkeypatch.setenv(USERNAME, password and server.auth[0])
    monkeypatch.setenv(PASSWORD, password)
    with pytest.raises(InputError, match=f"{cause}.*\n.*Secret kfvision-mlflow") as first_step:
        snapshot(tiny_task(), str(shapes), str(tmp_path))
    message = str(first_step.value)
    assert "wrong password" not in message
    assert [check.message for check in run_checks(None, str(tmp_path), "") if not check.ok] == [message]
    with pytest.raises(InputError) as upload, connect_to(server.address):
        client.log_text(run_id, "other", "model/weights.txt")
    assert str(upload.value) == message
    words = ("promote", "models:/pets/1") if password else ("predict", "models:/pets@champion", shapes / "red/0.png")
    printed = kfvision(*words, "--workspace", tmp_path, status=2).stderr
    assert " ".join(printed.split()) == " ".join(f"error: {message}".split())


@pytest.mark.long
def test_a_backup_of_a_busy_server_opens_elsewhere_with_the_secret_that_is_there(server, monkeypatch, tmp_path):
    client, done, logged = client_of(server, monkeypatch), threading.Event(), []
    colleague = {"username": "colleague", "password": "her own password"}
    requests.post(f"{server.address}{API}/users/create", json=colleague, auth=server.auth).raise_for_status()
    run_id = client.create_run(client.create_experiment("busy")).info.run_id

    def keep_writing():
        while not done.is_set():
            client.log_text(run_id, "content", f"{len(logged)}.txt")
            logged.append(client.log_metric(run_id, "files", len(logged), step=len(logged)))

    (writer := threading.Thread(target=keep_writing)).start()
    try:
        wait_for(lambda: logged, 30)
        backup = in_pod(server.volume, "backup").stdout
    finally:
        done.set()
        writer.join()

    volume = write_files(tmp_path / "volume", {"mlflow.db": b"damaged" * 999, "mlflow.db-journal": b"its journal"})
    in_pod(volume, "restore", input=backup)
    with charts_server(volume, with_login(server.auth[0], "a rotated password\n")) as restored:
        client = client_of(restored, monkeypatch)
        check_champion(client, "pets", tmp_path)
        assert len(client.list_artifacts(run_id)) >= len(client.get_metric_history(run_id, "files")) > 0
        assert status_for(restored, server.auth) == 401
    with charts_server(volume, with_login("renamed", "a third password")) as renamed:
        hers = tuple(colleague.values())
        assert [status_for(renamed, auth) for auth in (renamed.auth, restored.auth, hers)] == [200, 401, 200]
        alias = {"name": "pets", "alias": "champion", "version": "1"}
        assert (
            requests.post(f"{renamed.address}{API}/registered-models/alias", json=alias, auth=hers).status_code == 403
        )
    assert [file.read_bytes()[:7] for file in volume.glob("backups/*/mlflow.db")] == [b"damaged"]


def archive_of(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def test_what_is_no_whole_backup_changes_nothing(tmp_path):
    files = {"mlflow.db": empty_database(), "artifacts/1/weights": os.urandom(9999)}
    volume, whole = Volume(write_files(tmp_path / "volume", files)), io.BytesIO()
    write_backup(volume, whole)
    whole = whole.getvalue()
    flipped = whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]
    broken_off = archive_of({"artifacts/1/weights": b"other"})
    foreign = [archive_of(files | {name: b"x"}) for name in ("artifacts/../../outside", "notes.txt")]
    for content in b"", whole[:-3], whole[: len(whole) // 2], flipped, gzip.decompress(whole), broken_off, *foreign:
        with pytest.raises(InputError, match="no whole backup"):
            stage_backup(volume, io.BytesIO(content))
        volume.open()
        assert read_files(tmp_path) == {f"volume/{key}": content for key, content in files.items()}


def test_an_upgrade_keeps_the_former_databases_and_a_failed_one_changes_nothing(tmp_path):
    from alembic import command
    from alembic.config import Config
    from mlflow.server.auth.db.utils import INITIAL_REVISION, migrate
    from sqlalchemy import create_engine

    volume = Volume(write_files(tmp_path / "volume", {"mlflow.db": empty_database()}))
    database, accounts = volume.root / "mlflow.db", volume.root / "accounts.db"
    version = "SELECT * FROM alembic_version"
    newest = query(database, version)
    MlflowClient(sqlite_uri(database)).create_experiment("pets", "mlflow-artifacts:/1")
    (failing := tmp_path / "failing").mkdir()
    copy_databases(volume.root, failing)
    config = Config()
    config.set_main_option("script_location", "mlflow.store:db_migrations")
    config.set_main_option("sqlalchemy.url", sqlite_uri(database))
    command.downgrade(config, "-1")
    migrate(create_engine(sqlite_uri(accounts)), INITIAL_REVISION)
    before, former = read_files(volume.root), query(database, version)

    volume.open()
    volume.open()
    (kept,) = (volume.root / "backups").iterdir()
    assert read_files(kept) == before and query(database, version) == newest != former
    assert query(accounts, "SELECT * FROM alembic_version_auth") != [(INITIAL_REVISION,)]
    assert ("pets",) in query(database, "SELECT name FROM experiments")

    query(failing / "mlflow.db", "UPDATE alembic_version SET version_num = '451aebb31d03'")  # MLflow's first
    before = read_files(failing)
    with pytest.raises(KfvisionError, match="could not upgrade a copy"):
        Volume(failing).open()
    assert read_files(failing) == before


def test_a_server_whose_database_is_of_a_later_mlflow_waits_for_the_copy_from_before(tmp_path):
    volume = write_files(tmp_path, {"backups/before/mlflow.db": empty_database()})
    shutil.copy(volume / "backups/before/mlflow.db", volume)
    query(volume / "mlflow.db", "UPDATE alembic_version SET version_num = 'later'")
    objects = rendered(SERVER)
    command, settings = server_command(objects, volume, free_port()), os.environ | variables_of(objects)
    with subprocess.Popen(command, env=settings, stderr=subprocess.PIPE, text=True) as waiting:
        try:
            assert "is of a later MLflow" in waiting.stderr.readline()
            assert b"backups/before" in in_pod(volume, "restore", volume / "backups/typo", status=2).stderr
            in_pod(volume, "restore", volume / "backups/before")
            assert waiting.poll() is None
        finally:
            waiting.terminate()
    Volume(volume).open()
    assert query(volume / "mlflow.db", "SELECT * FROM alembic_version") != [("later",)]
