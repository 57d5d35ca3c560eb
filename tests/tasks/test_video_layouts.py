"""Which files of a folder are a video dataset's samples, and their classes, splits and groups."""

import io

import pytest
from PIL import Image

from helpers import encoded, texture, write_files
from kfvision.errors import InputError
from kfvision.storage.folder import FolderStore
from remedies import offered, read_data
from synthetic_videos import movie_of_kind

STREAM, STILL_GIF = movie_of_kind("ts", 3), encoded(texture(0), "GIF")
SCRIPT = b"export const clips = ['a.mp4'];\n" * 99


def animated_gif():
    """It plays once, so nothing near its start says that it is animated."""
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "GIF", save_all=True, append_images=[Image.new("L", (8, 8), 99)])
    return file.getvalue()


GIF = animated_gif()


def empty(*names):
    return dict.fromkeys(names, b"")


def found_in(tmp_path, files, *overrides, data=""):
    return read_data(write_files(tmp_path / "data", files) / data, "video-small", *overrides)


CLIPS = empty("a/1.mp4", "a/2.mp4", "b/1.mp4", "b/2.mp4")
FRAMES = empty(*(f"{folder}/{at}.jpg" for folder in ("a/x", "a/y", "b/x", "b/y") for at in (1, 2)))
FOLDERS = ["a/x", "a/y", "b/x", "b/y"]
GIFS = dict.fromkeys(["a/1.gif", "a/2.gif", "a/run.gif", "b/1.gif", "b/2.gif"], GIF)


@pytest.mark.parametrize(
    ("files", "samples"),
    [
        pytest.param(named := empty("a/1.MPG", "a/2.wmv", "b/1.mxf", "b/2.h264"), named, id="by name"),
        pytest.param(told := dict.fromkeys(["a/1.ts", "a/2.MTS", "b/1", "b/2.dat"], STREAM), told, id="by content"),
        pytest.param(CLIPS | {"a/index.ts": SCRIPT, "web/go.mod": SCRIPT, "b/3.ogg": b"OggS"}, CLIPS, id="code, sound"),
        pytest.param(CLIPS | {"a/1.gif": GIF, "a/3.gif": GIF}, CLIPS, id="previews with the videos' names"),
        pytest.param(CLIPS | {"a/all.gif": GIF, "docs/demo.gif": GIF, "gifs/1.gif": GIF}, CLIPS, id="other previews"),
        pytest.param(CLIPS | {"a/3.gif": GIF}, [*CLIPS, "a/3.gif"], id="a GIF that is numbered among the videos"),
        pytest.param(GIFS, GIFS, id="GIFs alone"),
        pytest.param(GIFS | empty("demo.mp4"), GIFS, id="GIFs and a demo"),
        pytest.param(GIFS | empty("a/1.jpg", "b/1.jpg"), GIFS, id="GIFs and posters"),
        pytest.param(FRAMES | {"web/index.ts": SCRIPT, "demo.gif": GIF}, FOLDERS, id="frames, code and a demo"),
        pytest.param(FRAMES | {"a/1.gif": GIF, "a/x/all.gif": GIF, "b/x.gif": GIF}, FOLDERS, id="frames and previews"),
        pytest.param({name.replace("jpg", "gif"): STILL_GIF for name in FRAMES}, FOLDERS, id="frames that are GIFs"),
    ],
)
def test_which_files_are_the_videos(tmp_path, files, samples):
    assert {file.entry.key: file.label for file in found_in(tmp_path, files).files} == {one: one[0] for one in samples}


def test_only_the_start_of_an_unrelated_file_is_read(tmp_path, monkeypatch):
    asked, read_range = [], FolderStore.read_range

    def counted(store, key, offset, length):
        asked.append(length)
        return read_range(store, key, offset, length)

    monkeypatch.setattr(FolderStore, "read_range", counted)
    found_in(tmp_path, CLIPS | dict.fromkeys(["model.bin", "a/x.ts", "a/x.gif"], bytes(2**20)))
    assert 0 < sum(asked) <= 4096


def samples_of(found):
    return {file.entry.key: (file.label, file.given_split, file.group) for file in found.files}


def test_gifs_that_were_taken_for_previews_count_once_a_label_file_lists_them(tmp_path):
    files = CLIPS | {"a/run.gif": GIF, "a/1.gif": GIF}
    assert "GIFs that seem to be previews: 2" in found_in(tmp_path, files).notes[-1]
    table = "".join(f"{name},{name[0]}\n" for name in (*CLIPS, "a/run.gif"))
    found = found_in(tmp_path, {"labels.csv": f"video,label\n{table}".encode()})
    assert samples_of(found).keys() == {*CLIPS, "a/run.gif"} and not found.missing


@pytest.mark.parametrize(
    ("path", "group"),
    [
        ("{c}/v_{c}_0{r}/v_{c}_0{r}_0{n}.mpg", "v_{c}_0{r}"),
        ("{c}/v_{c}_g0{r}_c0{n}.avi", "v_{c}_g0{r}"),
        ("{c}/Film_{r}_{c}_u_nm_np1_ba_goo_{n}.avi", "Film_{r}_{c}"),
        ("{c}/{c}-_abcd{r}_00000{n}_000015.mp4", "{c}-_abcd{r}"),
        ("{c}/{c}{r}_clip0{n}.mp4", "{c}{r}"),
        ("{c}/Match {r}-Scene-00{n}{k}.mp4", "Match {r}"),
        ("{c}/video{r}_clip{n}.mp4", "video{r} in {c}"),
        ("{c}/{c}{r}_clip{k}{n}_flip.mp4", "{c}{r}"),
        ("{c}/202{r}/202{r}_0{n}.mp4", None),
        ("{c}/202{r}/{c}{n}.mp4", None),
        ("{c}/videos/videos_{r}{n}.mp4", None),
        ("{c}/{c}_{r}{n}.mp4", None),
        ("{c}/{c}_clip{r}{n}.mp4", None),
        ("{c}/our_clip{k}{r}{n}.mp4", None),
    ],
)
def test_clips_of_one_recording_are_a_group(tmp_path, path, group):
    clips = [{"c": c, "k": k, "r": r, "n": n} for k, c in enumerate(("walk", "jump")) for r in (1, 2) for n in (1, 2)]
    expected = {path.format(**one): (one["c"], None, group and group.format(**one)) for one in clips}
    assert samples_of(found_in(tmp_path, empty(*expected))) == expected
    if "flip" not in path:
        assert not any(file.group for file in found_in(tmp_path, {}, "data.group_column=none").files)


def test_a_tables_group_comes_before_the_names(tmp_path):
    table = b"video,label,group\nr1_clip1.mp4,a,x\nr1_clip2.mp4,a,\nr2_clip1.mp4,b,y\nr2_clip2.mp4,a,y"
    files = empty("r1_clip1.mp4", "r1_clip2.mp4", "r2_clip1.mp4", "r2_clip2.mp4") | {"labels.csv": table}
    assert [file.group for file in found_in(tmp_path, files).files] == ["x", "r1", "y", "y"]


HMDB51 = empty(*(f"hmdb51_org/{c}/{name}.avi" for c in ("run", "brush_hair") for name in ("#x", "y", "z"))) | {
    f"splits/{c}_test_split{fold}.txt": lines
    for c in ("run", "brush_hair")
    for fold, lines in ((1, b"#x.avi 1 \r\ny.avi 2 \r\nz.avi 0 \r\n"), (2, b"#x.avi 0\ny.avi 1\nz.avi 2\n"))
}


@pytest.mark.parametrize(("fold", "train", "test"), [(1, "#x", "y"), (2, "y", "z")])
def test_the_numbers_in_hmdb51s_lists_are_splits(tmp_path, fold, train, test):
    found = found_in(tmp_path, HMDB51, f"data.fold={fold}")
    assert samples_of(found) == {
        f"hmdb51_org/{c}/{name}.avi": (c, split, None)
        for c in ("run", "brush_hair")
        for name, split in ((train, "train"), (test, "test"))
    }
    assert len(found.notes) == 1 and "mark 0, for neither split: 2" in found.notes[0]


KINETICS = empty("p_000001_000011.mp4", "q.mp4") | {
    "k.csv": b"label,youtube_id,time_start,time_end,split,kind,side,channel\n"
    b"a,p,1,11,train,c,test,u\nb,q,2,12,test,d,train,u"
}


@pytest.mark.parametrize(
    ("keys", "samples"),
    [
        ("", [("a", "train", "p"), ("b", "test", "q")]),
        ("label_column=kind split_column=7 group_column=Channel", [("c", "test", "u"), ("d", "train", "u")]),
        ("split_column=none group_column=none format=kinetics delimiter=,", [("a", None, None), ("b", None, None)]),
    ],
)
def test_kinetics_csv_is_read_by_the_columns_keys(tmp_path, keys, samples):
    assert list(samples_of(found_in(tmp_path, KINETICS, *(f"data.{key}" for key in keys.split()))).values()) == samples


def test_kinetics_clips_are_told_from_their_copies(tmp_path):
    videos = ["videos/p_000001_000011.mp4", "videos/q.mp4.webm"]
    copies = [f"{folder}/{name}" for folder in ("resized", "2024") for name in videos]
    found = found_in(tmp_path, empty(*videos) | dict.fromkeys(copies, b"other") | {"k.csv": KINETICS["k.csv"]})
    assert list(samples_of(found)) == videos and not found.missing


UCF101 = CLIPS | {"trainlist02.txt": b"a/1.mp4 1\nb/1.mp4 2", "testlist02.txt": b"a/2.mp4\nb/2.mp4"}
OWN_TABLE = {"own.csv": b"video,kind\na/1.mp4,x\na/2.mp4,y\nb/1.mp4,x\nb/2.mp4,y"}
NUMBERED = {"trainlist01.txt": b"a/1.mp4 1\na/2.mp4 2\nb/1.mp4 1", "testlist01.txt": b"b/2.mp4 2"}
QUOTED = {"k.csv": KINETICS["k.csv"].replace(b"\na,", b'\n"a, b",')}


@pytest.mark.parametrize(
    ("files", "keys", "words", "change", "labels"),
    [
        (UCF101, [], "no lists for data.fold 1", None, "aabb"),
        (KINETICS | {"old.csv": KINETICS["k.csv"].replace(b"\na,", b"\nx,")}, [], "disagree on 1", None, "xb"),
        (UCF101 | empty("vallist02.txt"), ["data.fold=2"], "is empty", None, "aabb"),
        (CLIPS, ["data.fold=2"], "there are none", None, "aabb"),
        (UCF101 | OWN_TABLE, ["data.label_column=kind"], "no columns to choose", None, "xyxy"),
        (
            CLIPS | NUMBERED,
            [],
            "Rename the lists",
            {"train.txt": NUMBERED["trainlist01.txt"], "test.txt": b"b/2.mp4 2"},
            "1212",
        ),
        (KINETICS | {"k.csv": QUOTED["k.csv"].replace(b'"', b"")}, [], "Quote its label", QUOTED, ["a, b", "b"]),
    ],
)
def test_each_remedy_leads_to_the_right_labels(tmp_path, files, keys, words, change, labels):
    with pytest.raises(InputError, match=words) as caught:
        found_in(tmp_path, files, *keys)
    if change:
        videos = {name: b"" for name in files if name.endswith(".mp4")}
        found = found_in(tmp_path / "changed", videos | change, *keys)
    else:
        found = found_in(tmp_path, {}, *keys, *offered(caught.value)[0])
    assert [file.label for file in sorted(found.files)] == list(labels)
