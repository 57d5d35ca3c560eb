import copy
import io
import random
import shutil
import tarfile
import zipfile
import zlib

import pytest

from file_damage import flip
from helpers import encoded, prepared, read_files, texture, tiny_task
from kfvision.data.source import archives
from kfvision.data.source.files import list_source
from kfvision.errors import InputError, SourceChanged
from kfvision.steps.prepare import prepare
from kfvision.steps.snapshot import snapshot
from kfvision.storage import open_store
from s3_server import upload


def packed(path, files, method=zipfile.ZIP_DEFLATED):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", "")) as archive:
        for name, content in files.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.xz", "a.tar.bz2"])
def test_an_archive_gives_the_dataset_of_its_folder(shapes, prepared_workspace, tmp_path, name, monkeypatch):
    monkeypatch.setattr(archives, "_BLOB_BYTES", 100_000)
    files = {f"./my shapes/{key}": content for key, content in read_files(shapes).items()}
    files |= {"__MACOSX/my shapes/red/._0.png": b"x", "README": b"x", "my shapes/red/.DS_Store": b""}
    dataset, summary = prepared(tiny_task(), packed(tmp_path / name, files), tmp_path / "ws", max_parts=2)
    assert (dataset.id, summary["ignored"]) == (prepared_workspace.id, 3)
    files["my shapes/red/new"] = encoded(texture(999))
    assert prepared(tiny_task(), packed(tmp_path / name, files), tmp_path / "ws")[1]["processed"] == 1


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_an_archive_with_a_label_file_in_a_bucket(shapes, prepared_workspace, tmp_path, s3_root, name):
    files = list(read_files(shapes).items())
    table = "".join(f"{number}.png;{key.partition('/')[0]}\n" for number, (key, _) in enumerate(files))
    files = {f"x/images/{number}.png": content for number, (_, content) in enumerate(files)}
    (tmp_path / "up").mkdir()
    packed(tmp_path / "up" / name, files | {"x/labels.csv": table.encode()})
    assert (
        prepared(tiny_task(), f"{upload(tmp_path / 'up', s3_root)}/{name}", f"{s3_root}/ws")[0].id
        == prepared_workspace.id
    )


def test_a_zips_names_as_windows_and_macos_write_them(shapes, tmp_path):
    files = {key.replace("red", "rXXd").replace("blue/", "blue\\"): one for key, one in read_files(shapes).items()}
    path = packed(tmp_path / "a.zip", files, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"rXXd", "réd".encode()))  # UTF-8, with no flag that says so
    assert prepared(tiny_task(), path, tmp_path / "ws")[0].classes == ["blue", "green", "réd"]


def test_names_that_climb_are_written_nowhere_and_links_are_followed(shapes, tmp_path):
    files = {key.replace("red/", "../../red/"): content for key, content in read_files(shapes).items()}
    with tarfile.open(packed(tmp_path / "a.tar", files), "a") as archive:
        (link := tarfile.TarInfo("blue/twin.png")).type, link.linkname = tarfile.SYMTYPE, "1.png"
        archive.addfile(link)
    summary = prepared(tiny_task(), tmp_path / "a.tar", tmp_path / "deep/er/ws")[1]
    assert summary["class_counts"]["red"] == 40 and not list(tmp_path.rglob("*.png"))
    assert summary["duplicates"] == [{"path": "blue/twin.png", "same_as": "blue/1.png"}]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_an_archive_that_is_cut_short_is_refused(shapes, tmp_path, name):
    path = packed(tmp_path / name, read_files(shapes))
    content = path.read_bytes()
    cut = content.rindex(b"ustar") - 257 if name == "a.tar" else len(content) - 6  # a tar, between two members
    path.write_bytes(content[:cut])
    with pytest.raises(InputError, match=rf"{name} is no whole zip or tar"):
        prepared(tiny_task(), path, tmp_path / "ws")


def test_a_tar_with_a_damaged_header_is_refused(shapes, tmp_path):
    path = packed(tmp_path / "a.tar", read_files(shapes))
    flip(path, path.read_bytes().rindex(b"ustar") - 257)
    with pytest.raises(InputError, match="a header is missing or damaged"):
        prepared(tiny_task(), path, tmp_path / "ws")


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_one_that_unpacks_past_the_limit_is_refused_before_it_is_unpacked(tmp_path, name, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 2**20)
    monkeypatch.setattr(archives, "_BLOB_BYTES", 2**10)
    with pytest.raises(InputError, match="limit of 100 times"):
        prepared(tiny_task(), packed(tmp_path / name, {"a/1.png": bytes(2**23)}), tmp_path / "ws")
    assert not list(tmp_path.rglob("blob-*"))


def test_a_damaged_member_is_quarantined_and_a_replaced_archive_stops_the_run(shapes, tmp_path):
    files = read_files(shapes)
    path = packed(tmp_path / "a.zip", files, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(files["red/3.png"][-40:], bytes(40)))
    (bad,) = prepared(tiny_task(), path, tmp_path / "ws")[1]["quarantined"]
    assert bad["path"] == "red/3.png" and "damaged in the archive" in bad["reason"]

    (part,) = snapshot(tiny_task(), str(path), str(tmp_path / "other"), for_training=False).parts
    shutil.move(packed(tmp_path / "b.zip", files), path)
    with pytest.raises(SourceChanged, match=r"a\.zip changed"):
        prepare(part)


def test_names_in_a_code_page_are_read_from_their_unicode_field_or_refused(shapes, tmp_path):
    def pack(with_field):
        with zipfile.ZipFile(path := tmp_path / f"{with_field}.zip", "w") as archive:
            archive.writestr("banner.png", encoded(texture(1)))
            for key, content in read_files(shapes).items():
                info, name = zipfile.ZipInfo("a/" + key.replace("red", "rXXd")), "a/" + key.replace("red", "r狗d")
                field = b"\1" + zlib.crc32(name.encode("gbk")).to_bytes(4, "little") + name.encode()
                info.extra = b"up" + len(field).to_bytes(2, "little") + field if with_field else b""
                archive.writestr(info, content)
        path.write_bytes(path.read_bytes().replace(b"rXXd", "r狗d".encode("gbk")))
        return path

    assert prepared(tiny_task(), pack(True), tmp_path / "ws")[0].classes == ["blue", "green", "r狗d"]
    with pytest.raises(InputError, match="code page that it does not state"):
        prepared(tiny_task(), pack(False), tmp_path / "ws")


def test_a_zip_that_wrongly_calls_its_names_utf8_is_not_called_damaged(tmp_path):
    path = packed(tmp_path / "a.zip", {"é/1.png": b"1", "b/2.png": b"2"})
    path.write_bytes(path.read_bytes().replace("é".encode(), "ée".encode("cp1252")))
    with pytest.raises(InputError, match=r"code page that it does not state, such as '\\xe9e/1\.png'. Unpack it"):
        prepared(tiny_task(), path, tmp_path / "ws")


def test_too_many_members_a_password_and_a_workbook_are_refused(tmp_path, monkeypatch):
    path = packed(tmp_path / "a.zip", {"a/1.png": b"1", "b/2.png": b"2"})
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + 8] |= 1
    for name, expected in (("locked.zip", "has a password"), ("labels.xlsx", "is a workbook")):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=expected):
            prepared(tiny_task(), tmp_path / name, tmp_path / "ws")
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1)
    with pytest.raises(InputError, match="limit of 1 members"):
        prepared(tiny_task(), path, tmp_path / "ws")


def repeating(path, kind, count):
    """An archive in which `count` more names stand for the same 100 kB."""
    content = random.Random(0).randbytes(100_000)
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a/first.png", content)
            for number in range(count):
                archive.filelist.append(copy.copy(archive.filelist[0]))
                archive.filelist[-1].filename = f"a/{number}.png"
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for number in range(count):  # before their file
            link = tarfile.TarInfo(f"a/{number}.png")
            link.type, link.linkname = kind, "a/first.png" if kind == tarfile.LNKTYPE else "first.png"
            archive.addfile(link)
        (info := tarfile.TarInfo("a/first.png")).size = len(content)
        archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.tar", tarfile.LNKTYPE), ("a.tar.gz", tarfile.LNKTYPE), ("a.tar", tarfile.SYMTYPE), ("a.zip", "zip")],
)
def test_names_that_share_their_bytes_each_count_towards_the_limit(tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 2**20)
    scratch = open_store(str(tmp_path / "scratch")).child
    assert len(list_source(str(repeating(tmp_path / f"few-{name}", kind, 50)), scratch).entries) == 51
    many = str(repeating(tmp_path / name, kind, 400))
    for _ in range(2):  # the second finds an index
        with pytest.raises(InputError, match="limit of 100 times"):
            list_source(many, scratch)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_sparse_member_is_refused(tmp_path, format):
    with tarfile.open(tmp_path / "a.tar", "w", format=format) as archive:
        info = tarfile.TarInfo("a/1.png")
        if format == tarfile.GNU_FORMAT:
            info.type = tarfile.GNUTYPE_SPARSE
        else:
            info.pax_headers = {"GNU.sparse.map": "0,0", "GNU.sparse.size": "100000000"}
        archive.addfile(info)
    with pytest.raises(InputError, match=r"holds the sparse file a/1\.png"):
        list_source(str(tmp_path / "a.tar"), open_store(str(tmp_path / "scratch")).child)


@pytest.mark.parametrize("damaged", ["archive.json", "members.parquet"])
def test_a_damaged_index_is_made_again(tmp_path, damaged):
    path, scratch = packed(tmp_path / "a.tar.gz", {"a/1.png": b"one"}), open_store(str(tmp_path / "scratch")).child
    list_source(str(path), scratch)
    (stored,) = tmp_path.rglob(damaged)
    stored.write_bytes(stored.read_bytes()[:-20])
    assert list_source(str(path), scratch).store.read("a/1.png") == b"one"
