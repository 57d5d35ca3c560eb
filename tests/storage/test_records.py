"""Records and tables are checked whole."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kfvision.storage import open_store, records

RECORD = {"classes": ["chat", "żółw", "caf\udce9"], "share": 0.1, "steps": 12, "by_class": {"0": None}}
TABLE = pa.table({"label": ["cat", "dog", "cat"], "crc32": [1, 2, 3]})
FILES = {
    "record": (records.write_record, records.read_record, RECORD),
    "table": (records.write_table, records.read_table, TABLE),
}


@pytest.mark.parametrize("form", FILES)
def test_no_flipped_bit_and_no_cut_changes_what_is_read(form, tmp_path):
    (write, read, value), store, path = FILES[form], open_store(str(tmp_path)), tmp_path / "file"
    write(store, "file", "scores", value)
    content = path.read_bytes()
    assert read(store, "file", "scores") == value
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(content):
            for bit in range(8):
                file.seek(place)
                file.write(bytes([byte ^ 1 << bit]))
                try:
                    assert read(store, "file", "scores") == value and form == "record"  # such as \u017C for \u017c
                except records.Damaged as error:
                    assert str(path) in str(error)
            file.seek(place)
            file.write(bytes([byte]))
        for size in reversed(range(len(content))):
            file.truncate(size)
            with pytest.raises(records.Damaged):
                read(store, "file", "scores")


@pytest.mark.parametrize("form", FILES)
@pytest.mark.parametrize("later", [1, 2])
def test_a_sound_file_of_a_later_release_is_not_called_damaged(form, later, tmp_path, monkeypatch):
    (write, read, value), store = FILES[form], open_store(str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setitem(records.VERSIONS, "scores", records.VERSIONS["scores"] + later)
        write(store, "file", "scores", value)
    with pytest.raises(records.NewerFormat, match="Upgrade kfvision"):
        read(store, "file", "scores")


def test_other_programs_read_the_files_and_files_without_checksums_open(tmp_path):
    store, stamp = open_store(str(tmp_path)), {"format": "kfvision.scores", "format_version": 1}
    records.write_table(store, "new.parquet", "scores", TABLE)
    assert pq.read_table(tmp_path / "new.parquet") == TABLE
    pq.write_table(TABLE.replace_schema_metadata({"kfvision": json.dumps(stamp)}), tmp_path / "old.parquet")
    assert records.read_table(store, "old.parquet", "scores") == TABLE

    new = records.dump_record("scores", RECORD)
    assert RECORD.items() <= json.loads(new).items()
    for text in (json.dumps(stamp | RECORD), new.replace("\n", "\r\n")):
        assert records.parse_record(text, "scores", "a file") == RECORD


def test_a_damaged_column_name_shows_in_a_table_without_a_checksum(tmp_path):
    stamp = json.dumps({"format": "kfvision.scores", "format_version": 1})
    pq.write_table(TABLE.replace_schema_metadata({"kfvision": stamp}), path := tmp_path / "old.parquet")
    path.write_bytes(path.read_bytes().replace(b"label", b"lacel", 1))
    with pytest.raises(records.Damaged):
        records.read_table(open_store(str(tmp_path)), path.name, "scores")
