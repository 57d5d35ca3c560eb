"""Writes the predictions of many files as a table for other programs, without holding them in memory."""

import csv
import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kfvision.errors import InputError, printable
from kfvision.inference.batch import Outcome, UnlabelledFiles
from kfvision.inference.decision import Decision
from kfvision.storage import open_file

Row = dict[str, Any]
Rows = Callable[[], Iterator[Row]]  # each call starts again

_ROWS_AT_ONCE = 1024
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def check_output(output: str) -> None:
    """Before any file is predicted."""
    store, key = open_file(output or ".")
    if not output or store.child(key).is_folder() or _suffix(key) not in _WRITERS:
        raise InputError(
            f"--output is '{printable(output)}'. Name a file that ends in .parquet, .csv or .jsonl, "
            "such as predictions.parquet."
        )


def write_predictions(files: UnlabelledFiles, outcome: Outcome, output: str) -> str:
    """A row for each file, by path. The table appears whole or not at all. Gives its address."""
    decision, (store, key) = Decision.of(files.bundle), open_file(output)
    with closing(sqlite3.connect("")) as spool:  # a temporary file, which even a kill does not leave behind
        spool.execute("CREATE TABLE answers (key, extra, prediction)")
        decided = (
            (*question, json.dumps(decision.apply(json.loads(seen.prediction))))
            for question, seen in files.answers(outcome)
        )
        spool.executemany("INSERT INTO answers VALUES (?, ?, ?)", decided)
        spool.execute("CREATE INDEX by_key ON answers (key)")

        def rows() -> Iterator[Row]:
            for entry in files.entries:
                prediction = {}
                if question := outcome.questions.get(entry):
                    found = spool.execute("SELECT prediction FROM answers WHERE key = ? AND extra = ?", question)
                    prediction = json.loads(found.fetchone()[0])
                yield {"path": printable(entry.key), **prediction, "error": outcome.errors.get(entry)}

        with store.writing(key) as path:
            _WRITERS[_suffix(key)](rows, path)
    return store.uri_of(key)


def _suffix(key: str) -> str:
    return key.rpartition(".")[2].lower() if "." in key else ""


def _columns(rows: Rows) -> list[str]:
    return [*dict.fromkeys(name for row in rows() for name in row if name != "error"), "error"]


def _write_jsonl(rows: Rows, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows())


def _write_csv(rows: Rows, path: Path) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
        return None if value is None else json.dumps(value, ensure_ascii=False)

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, _columns(rows))
        writer.writeheader()
        writer.writerows({name: cell(value) for name, value in row.items()} for row in rows())


def _write_parquet(rows: Rows, path: Path) -> None:
    """The types are found first, from all rows, since the first thousand may have no box to show them."""

    def parts() -> Iterator[list[Row]]:
        every = rows()
        return iter(lambda: list(islice(every, _ROWS_AT_ONCE)), [])

    try:
        schema = pa.schema({"path": pa.string(), "error": pa.string()})
        for part in parts():
            schema = pa.unify_schemas([schema, pa.schema(pa.array(part).type)], promote_options="permissive")
        schema = schema.remove(1).append(schema.field("error"))
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for part in parts():
                writer.write_table(pa.Table.from_pylist(part, schema))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InputError(f"These predictions do not fit typed columns: {error}. Write a .jsonl file.") from error


_WRITERS: dict[str, Callable[[Rows, Path], None]] = {
    "parquet": _write_parquet,
    "csv": _write_csv,
    "jsonl": _write_jsonl,
}
