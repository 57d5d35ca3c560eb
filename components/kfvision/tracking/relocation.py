"""MLflow stores absolute paths, and has no call that changes them. This mends them in its database."""

import sqlite3
from contextlib import closing
from pathlib import Path

from kfvision.errors import KfvisionError

_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
# Where the workspace was. A run's folder counts too, since its experiment may name another place.
_FORMER_PLACES = f"""
    SELECT artifact_location FROM experiments WHERE artifact_location GLOB 'file://*/mlflow/artifacts'
    UNION
    SELECT substr(artifact_uri, 1, length(artifact_uri) - length('/' || run_uuid || '/artifacts')) FROM runs
    WHERE artifact_uri GLOB 'file://*/mlflow/artifacts/{"?" * 32}/artifacts'
"""


def point_at(database: Path, artifacts: Path) -> None:
    """For a workspace that was moved or copied."""
    here = artifacts.as_uri()
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
            for old in {location for (location,) in connection.execute(_FORMER_PLACES)} - {here}:
                for table, column in _COLUMNS:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"here": here, "old": old},
                    )
    except sqlite3.Error as error:
        raise KfvisionError(f"{database} cannot be used: {error}. Make it writable, or restore it.") from error


def point_run_at(database_uri: str, run_id: str, artifact_uri: str) -> None:
    """Only this run changes. Its experiment may be someone else's."""
    from sqlalchemy import NullPool, create_engine, text
    from sqlalchemy.exc import SQLAlchemyError

    update = text("UPDATE runs SET artifact_uri = :uri WHERE run_uuid = :run")
    try:
        with create_engine(database_uri, poolclass=NullPool).begin() as connection:
            connection.execute(update, {"uri": artifact_uri, "run": run_id})
    except SQLAlchemyError as error:
        cause = str(error).partition("\n")[0]
        raise KfvisionError(f"MLflow's database cannot be written: {cause}. Make it writable, and run again.") from None
