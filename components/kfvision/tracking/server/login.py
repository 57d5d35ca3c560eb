"""The server's admin is whoever the Secret names at start-up. MLflow itself reads a password only the first time."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from kfvision.errors import InputError
from kfvision.tracking.database import sqlite_uri

_MIN_LENGTH = 12  # MLflow's rule
_REFUSED_BY_MLFLOW = "password1234"  # its former default


@dataclass(frozen=True)
class Login:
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
