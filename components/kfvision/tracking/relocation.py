"""MLflow stores absolute paths. This mends them in the database of a workspace that was moved or copied."""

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


def point_at(database: Path, artifacts: Path) -> None:
    here = artifacts.as_uri()
    query = (
        "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE 'file://%/mlflow/artifacts'"
    )
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
            for old in {location for (location,) in connection.execute(query)} - {here}:
                for table, column in _COLUMNS:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"here": here, "old": old},
                    )
    except sqlite3.Error as error:
        raise KfvisionError(f"{database} cannot be used: {error}. Make it writable, or restore it.") from error
