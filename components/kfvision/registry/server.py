"""Runs the chart's MLflow server, and takes or restores its backups."""

import argparse
import os
import secrets
import signal
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from kfvision.errors import InputError, KfvisionError
from kfvision.registry.database import sqlite_uri
from kfvision.registry.server_volume import (
    ACCOUNTS,
    ARTIFACTS,
    DATABASE,
    Volume,
    explaining,
    stage_backup,
    stage_copy,
    write_backup,
)

_MIN_LENGTH = 12  # MLflow's rule
_REFUSED_BY_MLFLOW = "password1234"  # its former default
_RETRY_S = 60
# Checking a password's hash is slow by design. With one worker, the cache never holds a password that was changed.
_AUTH_CONFIG = """[mlflow]
default_permission = READ
database_uri = {uri}
auth_cache_ttl_seconds = 300
"""


@dataclass(frozen=True)
class Login:
    """The server's admin is whoever the Secret names at start-up. MLflow itself reads a password only once."""

    username: str
    password: str = field(repr=False)

    @classmethod
    def take_from_environment(cls) -> "Login":
        """Without the white space around it, as steps read it."""
        username = os.environ.pop("MLFLOW_TRACKING_USERNAME", "").strip()
        password = os.environ.pop("MLFLOW_TRACKING_PASSWORD", "").strip()
        remedy = "Correct it in the Secret kfvision-mlflow, or in that of the chart's mlflow.existingSecret."
        if not username or ":" in username:
            raise InputError(f"MLFLOW_TRACKING_USERNAME is empty, or has a colon in it. {remedy}")
        if len(password) < _MIN_LENGTH or password == _REFUSED_BY_MLFLOW:
            raise InputError(
                f"MLFLOW_TRACKING_PASSWORD has fewer than {_MIN_LENGTH} characters, or is a well-known one. {remedy}"
            )
        return cls(username, password)

    def make_admin_in(self, database: Path) -> None:
        """The account that the Secret named before is deleted. Those that people have added stay."""
        from mlflow.server.auth.sqlalchemy_store import SqlAlchemyStore

        accounts = SqlAlchemyStore()
        accounts.init_db(sqlite_uri(database))
        with closing(sqlite3.connect(database, isolation_level=None)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS kfvision_login (username TEXT PRIMARY KEY)")
            connection.execute("INSERT OR IGNORE INTO kfvision_login VALUES (?)", [self.username])
            others = "FROM kfvision_login WHERE username != ?"
            for (former,) in connection.execute(f"SELECT username {others}", [self.username]).fetchall():
                if accounts.has_user(former):
                    accounts.delete_user(former)
            connection.execute(f"DELETE {others}", [self.username])
        if accounts.has_user(self.username):
            accounts.update_user(self.username, self.password, is_admin=True)
        else:
            accounts.create_user(self.username, self.password, is_admin=True)


def serve(volume: Volume, host: str, port: int) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # a container's first process would ignore it
    login = Login.take_from_environment()
    _open_when_possible(volume, login)
    with tempfile.NamedTemporaryFile("w", prefix="kfvision-", suffix=".ini", delete=False) as config:
        config.write(_AUTH_CONFIG.format(uri=sqlite_uri(volume.root / ACCOUNTS).replace("%", "%%")))
    settings = {
        "MLFLOW_AUTH_CONFIG_PATH": config.name,
        "MLFLOW_AUTH_ADMIN_USERNAME": login.username,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(32),  # it signs only the form that adds an account
    }
    command = [sys.executable, "-m", "mlflow", "server", "--app-name=basic-auth", "--workers=1"]
    command += [f"--host={host}", f"--port={port}", f"--backend-store-uri={sqlite_uri(volume.root / DATABASE)}"]
    command += [f"--artifacts-destination={volume.root / ARTIFACTS}"]
    os.execve(sys.executable, command, os.environ | settings)


def _open_when_possible(volume: Volume, login: Login) -> None:
    """A failure does not end the process, since a backup can only be restored in a container that runs."""
    while True:
        try:
            with explaining(f"MLflow's data in {volume.root} cannot be opened"):
                volume.open()
                login.make_admin_in(volume.root / ACCOUNTS)
            return
        except KfvisionError as error:
            remedy = f"Mend that, or restore a backup (docs/models.md). The next try is in {_RETRY_S} s."
            print(f"error: {error}\n{remedy}", file=sys.stderr, flush=True)
        time.sleep(_RETRY_S)


def back_up(volume: Volume) -> None:
    if sys.stdout.isatty():
        raise InputError("A terminal would damage the backup. Leave out kubectl's -t, and add: > mlflow.tar.gz")
    with explaining("The backup failed"):
        write_backup(volume, sys.stdout.buffer)


def restore(volume: Volume, copy: Path | None) -> None:
    with explaining("Nothing was restored"):
        if copy:
            stage_copy(volume, copy)
        else:
            stage_backup(volume, sys.stdin.buffer)
    print("The backup takes effect when the server starts again: kubectl rollout restart deployment/kfvision-mlflow")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m kfvision.registry.server", description=__doc__)
    parser.add_argument("--volume", type=Path, default=Path("/data"))
    verbs = parser.add_subparsers(dest="verb", required=True)
    serving = verbs.add_parser("serve", help="with the login in MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD")
    serving.add_argument("--host", default="127.0.0.1")
    serving.add_argument("--port", type=int, default=5000)
    verbs.add_parser("backup", help="write the databases and the artifacts to standard output, as .tar.gz")
    restoring = verbs.add_parser("restore", help="read a backup from standard input")
    restoring.add_argument("copy", type=Path, nargs="?", help="take this folder of the volume's backups/ instead")
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    volume = Volume(arguments.volume.absolute())
    try:
        if arguments.verb == "serve":
            serve(volume, arguments.host, arguments.port)
        elif arguments.verb == "backup":
            back_up(volume)
        else:
            restore(volume, arguments.copy)
    except KfvisionError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
