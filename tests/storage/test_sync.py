"""Between folders. test_sync_s3.py has the buckets."""

import errno
import os
import shutil
from unittest.mock import patch

import pytest

from helpers import kfvision, kfvision_json, read_files, write_files
from kfvision.api import InputError, KfvisionError, copy_parallel, sync
from kfvision.steps.sync import sync as sync_step
from kfvision.storage.sync.folder_side import FolderSide

FILES = {"a.txt": b"a", "cat/1.jpg": b"11", "cat/deep/2.jpg": b"22", "dog/é 3.png": b"", ".hidden": b"h"}


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "source", FILES)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def test_only_what_differs_is_copied_and_an_unchanged_tree_is_not_read(source, target, monkeypatch, tmp_path):
    assert sync(source, target).copied == sorted(FILES) and read_files(target) == FILES
    with patch.object(FolderSide, "sha256", None), patch.object(FolderSide, "read", None):
        assert sync(source, target).unchanged == 5
    for changed, key in ((source, "cat/1.jpg"), (target, "cat/deep/2.jpg")):
        info = (changed / key).stat()
        (changed / key).write_bytes(b"xx")
        os.utime(changed / key, ns=(info.st_atime_ns, info.st_mtime_ns))
        assert sync(source, target).copied == [key]
    monkeypatch.setenv("KFVISION_CACHE", str(tmp_path / "no index"))
    (target / "a.txt").write_bytes(b"b")
    assert sync(source, target).copied == ["a.txt"] and read_files(target) == read_files(source)


def test_deleting_is_asked_for_and_a_dry_run_changes_nothing(source, target):
    before = read_files(write_files(target, {"old/1": b"", "a.txt/in the way": b"", "cat": b"too", "keep.log": b""}))
    words = ["sync", source, target, "--delete", "--exclude", "*.log"]
    said = kfvision_json(*words, "--dry-run")["sync"]
    assert read_files(target) == before
    with pytest.raises(InputError, match=r"3 of the 5 files(?s:.*)a file and a folder"):
        sync(source, target)
    assert read_files(target).items() >= before.items()
    done = kfvision_json(*words)["sync"]
    assert said["deleted"] == done["deleted"] == ["a.txt/in the way", "cat", "old/1"] and len(said["copied"]) == 5
    assert read_files(target) == FILES | {"keep.log": b""} and not (target / "old").exists()


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (["*.jpg"], [], ["cat/1.jpg", "cat/deep/2.jpg"]),
        (["cat/"], ["deep"], ["cat/1.jpg"]),
        (["cat/deep", "/a.txt"], [], ["a.txt", "cat/deep/2.jpg"]),
        ([], ["**/*.txt", "cat/**/1.jpg", "dog"], [".hidden", "cat/deep/2.jpg"]),
        ([], [".*", "cat/*", "/1.jpg"], ["a.txt", "dog/é 3.png"]),
    ],
)
def test_patterns(source, target, include, exclude, expected):
    sync(source, target, include=include, exclude=exclude)
    assert sorted(read_files(target)) == expected


def test_a_source_that_is_missing_empty_or_partly_unreadable_deletes_nothing(source, target, tmp_path):
    write_files(target, {"precious": b"1"})
    (tmp_path / "empty/folder").mkdir(parents=True)
    (source / "broken").symlink_to("nowhere")
    for wrong, expected in (
        ("", "is empty"),
        (tmp_path / "typo", "does not exist"),
        (tmp_path / "empty", "holds no files"),
        (source / "a.txt", "is one file"),
        (tmp_path, "one lies in the other"),
        (source, "broken: it is a link to nothing"),
    ):
        said = kfvision("sync", wrong, target, "--delete", status=2).stderr
        assert expected in said and (target / "precious").exists()
    assert read_files(source) == FILES


def test_a_link_in_the_target_leads_nothing_out_of_it(source, target, tmp_path):
    outside = write_files(tmp_path / "outside", {"theirs": b"1"})
    target.mkdir()
    (target / "cat").symlink_to(outside)
    (target / "a.txt").symlink_to(outside / "theirs")
    with pytest.raises(InputError, match="is a link"):
        sync(source, target, delete=True)
    shutil.rmtree(source / "cat")
    sync(source, target, delete=True)
    assert read_files(outside) == {"theirs": b"1"} and (target / "a.txt").read_bytes() == b"a"


def test_a_file_that_changes_after_the_listing_is_copied_whole(source, target):
    listing = FolderSide.list

    def list_and_change(end, as_target):
        listed = listing(end, as_target)
        (source / "a.txt").write_bytes(b"longer now")
        (source / ".hidden").unlink(missing_ok=True)
        return listed

    with patch.object(FolderSide, "list", list_and_change):
        result = sync(source, write_files(target, {"old": b""}), delete=True)
    assert read_files(target) == read_files(source) | {"old": b""}
    assert (result.vanished, result.deleted) == ([".hidden"], [])


def test_moxings_call_takes_a_folder_a_file_or_a_list(source, target):
    copy_parallel(f"{source}/cat/", f"{target}/all", threads=16, is_processing=False)
    copy_parallel(f"{source}/a.txt", f"{target}/renamed.txt")
    copy_parallel(f"{source}/a.txt", f"{target}/into/")
    copy_parallel(str(source), f"{target}/some", ["cat/1.jpg"])
    assert sorted(read_files(target)) == ["all/1.jpg", "all/deep/2.jpg", "into/a.txt", "renamed.txt", "some/cat/1.jpg"]


@pytest.mark.parametrize(("delete", "stays"), [("false", True), ("False", True), (0.0, True), (True, False)])
def test_the_step_takes_every_rendering_of_a_truth_value(source, target, delete, stays):
    sync_step(str(source), str(write_files(target, {"old": b""})), delete, "", "'dog/é *' *.txt")
    assert (target / "old").exists() == stays and len(read_files(target)) == 3 + stays


def test_no_link_in_the_source_makes_it_delete_what_the_source_holds(source, target):
    before = read_files(write_files(target, {"disk/1": b"1", "raw/2": b"2"}))
    (source / "disk").symlink_to("/unmounted/disk")
    with pytest.raises(InputError, match="disk: it is a link to nothing"):
        sync(source, target, delete=True)
    (source / "train").symlink_to(target / "raw")
    with pytest.raises(InputError, match="train/2 leads by a link into"):
        sync(source, target, delete=True, exclude=["disk"])
    assert read_files(target).items() >= before.items()


def test_a_folder_that_cannot_be_listed_stops_it_unless_it_is_excluded(source, target):
    class Unreadable:
        name, is_symlink = "1.jpg", lambda _: False

        def stat(self):
            raise OSError(errno.EIO, "Input/output error")

    sync(source, target)
    scan = os.scandir
    with patch("os.scandir", lambda folder: [Unreadable()] if folder == source / "cat" else scan(folder)):
        with pytest.raises(KfvisionError, match="cat cannot be listed: Input/output"):
            sync(source, target, delete=True)
        assert sync(source, target, delete=True, exclude="cat").unchanged == 3
    assert read_files(target) == FILES


def test_an_empty_folder_gives_way_to_a_file(source, target):
    (target / "a.txt").mkdir(parents=True)
    sync(source, target)
    assert read_files(target) == FILES


@pytest.mark.parametrize("unseen", ["1.jpg", "deep", "cat"])
def test_a_folder_whose_listing_is_short_fails_and_deletes_nothing(source, target, unseen):
    """As on a network disk, or on a bucket that is mounted."""
    sync(source, target)
    write_files(source, {"new/1": b"1"})
    before, scan = read_files(write_files(target, {"new": b"in the way", "old": b""})), os.scandir

    def short_scan(folder):
        return [one for one in scan(folder) if one.name != unseen or not folder.is_relative_to(source)]

    with patch("os.scandir", short_scan), pytest.raises(KfvisionError, match="incomplete: it lacks cat/"):
        sync(source, target, delete=True)
    assert read_files(target) == before


def test_a_file_that_comes_back_during_the_sync_keeps_its_twin(source, target):
    write = FolderSide.write

    def write_and_restore(*arguments):
        (source / "back").write_bytes(b"1")
        return write(*arguments)

    with patch.object(FolderSide, "write", write_and_restore), pytest.raises(KfvisionError, match="it lacks back"):
        sync(source, write_files(target, {"back": b"1"}), delete=True)
    assert sync(source, target, delete=True).unchanged == 6


def test_where_a_disk_ignores_case_a_renamed_file_is_gone(source, target):
    (source / "A.TXT").hardlink_to(source / "a.txt")
    scan = os.scandir
    with patch("os.scandir", lambda folder: [one for one in scan(folder) if one.path != f"{source}/A.TXT"]):
        assert sync(source, write_files(target, {"A.TXT": b"a"}), delete=True).deleted == ["A.TXT"]


def test_the_cache_in_a_source_is_no_hole_in_its_listing(source, target, monkeypatch):
    monkeypatch.setenv("KFVISION_CACHE", str(source / "cache"))
    for folder in (source, target):
        write_files(folder, {"cache/kept": b"1"})
    assert sync(source, target, delete=True).deleted == []


@pytest.mark.parametrize("copied_earlier", [False, True])
def test_copies_and_their_folders_are_flushed_before_anything_is_deleted(source, target, copied_earlier):
    write_files(target, {"old name": b"11"})
    if copied_earlier:
        sync(source, target)
    flushed, fsync = set(), os.fsync

    def note_flush(descriptor):
        if (target / "old name").exists():
            flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    with patch("os.fsync", note_flush):
        assert sync(source, target, delete=True).deleted == ["old name"]
    assert flushed >= {path.stat().st_ino for path in (target, *target.rglob("*"))}


def test_a_flush_that_fails_deletes_nothing(source, target):
    write_files(target, {"old": b""})
    with (
        patch("os.fsync", side_effect=OSError(errno.EIO, "Input/output error")),
        pytest.raises(KfvisionError, match="cannot be flushed"),
    ):
        sync(source, target, delete=True)
    assert (target / "old").exists()


@pytest.mark.parametrize("include", [[], ["*.jpg"]])
def test_the_twins_of_files_on_a_disk_that_is_not_mounted_stay(source, target, tmp_path, include):
    disk = write_files(tmp_path / "disk", {"2019/fox.jpg": b"f"})
    (source / "cat/archive").symlink_to(disk)
    sync(source, target)
    disk.rename(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"cat/archive.* is a link to nothing"):
        sync(source, target, delete=True, include=include)
    assert (target / "cat/archive/2019/fox.jpg").exists()
    (source / "cat/archive").unlink()
    assert sync(source, target, delete=True, include=include).deleted == ["cat/archive/2019/fox.jpg"]
