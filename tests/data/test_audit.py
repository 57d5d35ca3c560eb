import io
import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fixed_camera import OBJECT_COLOURS, background, halved, scenes, with_noise, with_object
from helpers import SHARED_DATA, encoded, manifest, prepared, texture, tiny_task, write_files, write_shapes
from kfvision.data.duplicates.fingerprints import similar_pairs
from kfvision.data.prepared.shard_reader import ShardReader
from kfvision.errors import InputError
from kfvision.identity import sample_key
from kfvision.tasks import load_task
from synthetic_videos import movie


def task_storing(side, *overrides):
    return tiny_task(f"data.stored_size={side}", "data.decoder=pillow", *overrides)


def photo(seed, width=180, height=120):
    return texture(seed, width // 2, height // 2).resize((width, height))


def given_split(folder):
    write_shapes(folder / "train", 3)
    write_shapes(folder / "test", 1, first_seed=50)
    return folder


def groups_by_path(dataset):
    groups = {row["key"]: row["group"] for row in dataset.labels().to_pylist()}
    return {row["path"]: groups[row["key"]] for row in manifest(dataset) if groups[row["key"]]}


def test_copies_stay_only_on_their_side_furthest_from_training(tmp_path):
    data, first, second, third = given_split(tmp_path / "data"), photo(1000), photo(1001), photo(1002)
    files = {
        "test/blue/half.jpg": halved(encoded(first)),
        "val/red/square.webp": encoded(first.resize((100, 100)), "WEBP"),
        "train/red/a.png": encoded(first),
        "val/green/b.png": encoded(second),
        "train/green/b.bmp": encoded(second, "BMP"),
        "train/red/c.png": encoded(third),
        "train/blue/c.jpg": encoded(third, "JPEG"),
    }
    dataset, summary = prepared(task_storing(96), write_files(data, files), tmp_path / "ws")
    assert files.keys() & {row["path"] for row in manifest(dataset)} == {
        *("test/blue/half.jpg", "val/green/b.png", "train/red/c.png", "train/blue/c.jpg")
    }
    assert summary["leaks"] == [
        {"path": "train/green/b.bmp", "same_as": "val/green/b.png", "near": True},
        {"path": "train/red/a.png", "same_as": "test/blue/half.jpg", "near": True},
        {"path": "val/red/square.webp", "same_as": "test/blue/half.jpg", "near": True},
    ]
    assert {"path": "train/red/c.png", "same_as": "train/blue/c.jpg", "same_label": False} in summary["near_duplicates"]
    assert summary["class_splits"]["red"] == {"train": 4, "val": 0, "test": 1} and not groups_by_path(dataset)


def test_many_copies_of_a_photo_are_one_group_on_one_side_of_a_carved_split(tmp_path):
    data = write_shapes(tmp_path / "data", 10)
    for seed, (width, quality) in itertools.product((1, 2), itertools.product(range(96, 180, 12), range(60, 96, 6))):
        copy = encoded(photo(seed).resize((width, width * 2 // 3)), "JPEG", quality=quality)
        write_files(data, {f"{('red', 'blue')[width // 12 % 2]}/photo{seed}-{width}-{quality}.jpg": copy})
    dataset, _ = prepared(task_storing(64), data, tmp_path / "ws")
    copies = [row for row in manifest(dataset) if "photo" in row["path"]]
    assert {row["split"] for row in copies} == {"test"} and len(copies) > 8
    groups = groups_by_path(dataset)
    assert len(groups) == len(copies) and len(set(groups.values())) == 2
    assert len({(path.split("/")[1][:6], group) for path, group in groups.items()}) == 2


@pytest.mark.parametrize("kind, noise, side", [("plain", 0, 96), ("shaded", 2, 32), ("textured", 4, 96)])
def test_among_a_fixed_cameras_scenes_only_the_copies_are_leaks(tmp_path, kind, noise, side):
    taken = [encoded(scene, "BMP") for scene in scenes(60, background(kind, (160, 120)), seed=7, noise=noise)]
    files = {f"{'test' if at % 3 else 'train'}/{'ab'[at % 2]}/{at}.bmp": scene for at, scene in enumerate(taken)}
    files |= {f"test/a/copy-{at}.jpg": halved(taken[at]) for at in (0, 3, 6, 9)}
    summary = prepared(task_storing(side), write_files(tmp_path / "data", files), tmp_path / "ws")[1]
    expected = {(f"train/{'ab'[at % 2]}/{at}.bmp", f"test/a/copy-{at}.jpg") for at in (0, 3, 6, 9)}
    for listed in ("leaks", "near_duplicates"):
        assert {(one["path"], one["same_as"]) for one in summary[listed]} == expected


def test_tiny_and_plain_pictures_are_copies_where_their_pixels_are_equal(tmp_path):
    tiny, grey = texture(3, 8, 8), Image.new("RGB", (40, 40), (90, 90, 90))
    other = tiny.copy()
    other.putpixel((4, 4), (0, 0, 0))
    files = {"test/red/tiny.png": encoded(tiny), "test/red/grey.png": encoded(grey)}
    for name, image in {"tiny": tiny, "other": other, "grey": grey, "lighter": grey.point(lambda x: x + 2)}.items():
        files[f"train/red/{name}.bmp"] = encoded(image, "BMP")
    summary = prepared(task_storing(32), write_files(given_split(tmp_path / "data"), files), tmp_path / "ws")[1]
    assert [leak["path"] for leak in summary["leaks"]] == ["train/red/grey.bmp", "train/red/tiny.bmp"]


def test_a_video_saved_again_is_a_leak_and_other_clips_of_its_camera_are_not(tmp_path):
    ground, random = photo(5, 96, 64), np.random.default_rng(0)

    def frames(row, shown=range(40)):
        seen = (with_object(ground, (8 + 2 * at, row), (250, 250, 250), 0.01) for at in range(40))
        return [np.asarray(with_noise(one if at in shown else ground, 2, random)) for at, one in enumerate(seen)]

    passing = frames(20)
    files = {
        "train/a/passing.mp4": movie(passing),
        "test/a/again.webm": movie(passing[:-4], "webm", "libvpx-vp9"),
        "train/b/lower.mp4": movie(frames(40)),
        "train/a/brief.mp4": movie(frames(30, shown=range(7, 10))),
        "train/b/other.mp4": movie(frames(50)),
        "test/b/empty.mp4": movie(frames(30, shown=())),
    }
    task = load_task("video-small", ["data.val_share=0"], "")
    summary = prepared(task, write_files(tmp_path / "data", files), tmp_path / "ws")[1]
    assert summary["leaks"] == [{"path": "train/a/passing.mp4", "same_as": "test/a/again.webm", "near": True}]
    assert summary["splits"] == {"train": 3, "val": 0, "test": 2}


def test_a_still_cameras_clips_of_other_lengths_are_no_copies(tmp_path):
    scenes = [np.asarray(photo(seed, 96, 64)) for seed in (5, 6)]
    lengths = {"train/a/long.mp4": (0, 80), "test/a/short.mp4": (0, 36), "train/b/other.mp4": (1, 36)}
    files = {path: movie([scenes[scene]] * count) for path, (scene, count) in lengths.items()}
    task = load_task("video-small", ["data.val_share=0"], "")
    assert not prepared(task, write_files(tmp_path / "data", files), tmp_path / "ws")[1]["leaks"]


def test_an_unchanged_prepare_reads_no_pixels_and_a_changed_one_gives_the_fresh_id(tmp_path, monkeypatch):
    data, task = given_split(tmp_path / "data"), task_storing(64)
    write_files(data, {"train/red/a.png": encoded(photo(1)), "test/red/a.jpg": halved(encoded(photo(1)))})
    write_files(data, {"train/red/b.png": encoded(photo(2))})
    first = prepared(task, data, tmp_path / "ws")[1]
    with monkeypatch.context() as patch:
        patch.setattr(ShardReader, "read_part", lambda *_: pytest.fail("a shard was read"))
        again = prepared(task, data, tmp_path / "ws")[1]
    assert (again["id"], again["leaks"]) == (first["id"], first["leaks"]) and len(first["leaks"]) == 1

    write_files(data, {"test/red/b.jpg": halved(encoded(photo(2)))})
    grown = prepared(task, data, tmp_path / "ws")[1]
    assert len(grown["leaks"]) == 2 and grown["id"] == prepared(task, data, tmp_path / "fresh")[1]["id"]


def test_copies_are_found_across_stored_forms_and_doubted_without_pixels(tmp_path):
    from kfvision.data.duplicates.pictures import FingerprintedPicture, picture_of, stored_pictures
    from kfvision.data.duplicates.search import find_copies

    originals = {name: encoded(photo(seed)) for seed, name in enumerate(("red/a.png", "red/b.png"))}
    old = prepared(task_storing(32), write_files(write_shapes(tmp_path / "data", 6), originals), tmp_path / "ws")[0]
    a, b = map(sample_key, originals.values())
    among, form = stored_pictures(old.workspace, [a, b, bytes(32)]), task_storing(200).stored_form()
    files = {b"copy": halved(originals["red/a.png"]), b"new": encoded(photo(9)), b: originals["red/b.png"]}
    wanted = {key: picture_of(content, form) for key, content in files.items()}
    assert among.keys() == {a, b} and find_copies(wanted, among) == ({b"copy": [a], b: [b]}, set())

    elsewhere = {key: FingerprintedPicture(picture.fingerprint, lambda: None) for key, picture in among.items()}
    assert find_copies(wanted, elsewhere) == ({b: [b]}, {b"copy"})
    for shard in (tmp_path / "ws/shards" / old.form.id).glob("*.tar"):
        shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(InputError, match="Run again"):  # or the damage would change the scores, which are then stored
        find_copies(wanted, among)


def test_sorting_finds_the_pairs_that_comparing_all_does():
    random = np.random.RandomState(0)
    bits = random.randint(2, size=(500, 256), dtype=np.uint8)
    bits[250:] = bits[:250] ^ (random.rand(250, 256) < 0.05)
    expected = [[a, b] for a, b in itertools.combinations(range(500), 2) if (bits[a] != bits[b]).sum() <= 32]
    assert similar_pairs([np.packbits(row).tobytes() + bytes(4) for row in bits]).tolist() == expected
    assert len(expected) == 250 and not len(similar_pairs([]))


def test_halving_the_points_finds_each_ones_twin(monkeypatch):
    from kfvision.data.duplicates import search

    monkeypatch.setattr(search, "_LEAF", 100)
    random, rows = np.random.RandomState(0), np.arange(1000)
    points = np.tile(random.randint(100, 140, (500, 48)), (2, 1)) + random.randint(2, size=(1000, 48))
    found = search.nearest(points.astype(np.uint8), rows, rows, 3)
    assert (found[:, 0] == (rows + 500) % 1000).all() and all(len(set(row)) == 3 for row in found.tolist())


def write_table(folder, rows):
    """Each row is a split, or "" for none, and a group."""
    write_files(folder, {f"{at}.png": encoded(texture(at, 24, 24), compress_level=0) for at in range(len(rows))})
    has_split = any(split for split, _ in rows)
    lines = [f"{at}.png,{'ab'[at % 2]},{group}" + f",{split}" * has_split for at, (split, group) in enumerate(rows)]
    (folder / "labels.csv").write_text("\n".join(["file,label,group" + ",split" * has_split, *lines]))
    return folder


def test_groups_enter_the_manifest_and_the_id(tmp_path):
    task, sides = task_storing(32, "data.val_share=0"), ["train"] * 4 + ["test"] * 3

    def prepare_with(groups):
        return prepared(task, write_table(tmp_path / "data", list(zip(sides, groups, strict=True))), tmp_path / "ws")[0]

    without, grouped = prepare_with([""] * 7), prepare_with(["ann", "", "", "", "bob", "bob", ""])
    assert len({without.id, grouped.id, prepare_with(["ann", "", "", "", "bob", "", "bob"]).id}) == 3
    assert groups_by_path(grouped) == {"0.png": "ann", "4.png": "bob", "5.png": "bob"} and not groups_by_path(without)


def test_copies_in_test_join_the_groups_that_they_are_in(tmp_path):
    rows = [("train", "")] * 4 + [("test", group) for group in ("ann", "ann", "bob", "bob", "cy", "")]
    data = write_table(tmp_path / "data", rows)
    write_files(data, {f"{at}.png": encoded(photo(1), compress_level=level) for level, at in enumerate((5, 6, 9))})
    dataset = prepared(task_storing(32, "data.val_share=0"), data, tmp_path / "ws")[0]
    assert groups_by_path(dataset) == {f"{at}.png": "ann" for at in (4, 5, 6, 7, 9)} | {"8.png": "cy"}


def test_a_group_on_both_sides_of_a_given_split_stays_on_the_one_furthest_from_training(tmp_path):
    rows = [("train", "ann"), ("val", "ann"), ("test", "ann"), ("train", "bob"), ("val", "bob"), ("test", "")]
    data = write_table(tmp_path / "data", [*rows, ("train", "cy"), ("train", "cy")])
    summary = prepared(task_storing(32), data, tmp_path / "ws")[1]
    assert summary["splits"] == {"train": 2, "val": 1, "test": 2}
    assert summary["leaks"] == [
        {"path": "0.png", "same_as": "2.png", "group": "ann"},
        {"path": "1.png", "same_as": "2.png", "group": "ann"},
        {"path": "3.png", "same_as": "4.png", "group": "bob"},
    ]


def test_groups_that_leave_nothing_to_train_on_are_named_and_the_remedy_works(tmp_path):
    task, sides = task_storing(32, "data.val_share=0"), ["train", "train", "test", "test"]
    with pytest.raises(InputError, match="its groups are also in val or test, such as 'gate'"):
        prepared(task, write_table(tmp_path / "data", [(side, "gate") for side in sides]), tmp_path / "ws")
    summary = prepared(task, write_table(tmp_path / "data", [(side, "") for side in sides]), tmp_path / "ws")[1]
    assert summary["splits"] == {"train": 2, "val": 0, "test": 2}


def test_prepare_says_when_groups_skew_the_shares_or_are_too_few_and_a_given_split_ends_it(tmp_path, capsys):
    from kfvision.data.source.splits import SplitRule

    task = task_storing(32, "data.test_share=0.1", "data.val_share=0.1", "gate.min_samples=6")
    names, rule = [f"farm{number}" for number in range(200)], SplitRule(frozenset(), 0.1, 0.1)
    train, val, test = (
        [name for name in names if rule.split_of(b"", None, name) == side] for side in ("train", "val", "test")
    )
    groups = train[:38] * 2 + val[:2] * 8 + val[2:5] + test[:2] * 2 + test[2:3]
    data = write_table(tmp_path / "data", [("", group) for group in groups])
    skewed, few = prepared(task, data, tmp_path / "ws")[1]["notes"]
    assert "76/19/5%" in skewed and "Two groups make 84% of val" in skewed and "a column 'split'" in skewed
    assert "too few groups to decide on: 3, with 5 samples" in few and "fewer than 6 (gate.min_samples)" in few
    assert skewed in capsys.readouterr().err

    sides = dict.fromkeys(train[:6], "test") | dict.fromkeys(train[6:12], "val")
    write_table(data, [(sides.get(group, "train"), group) for group in groups])
    assert not prepared(task, data, tmp_path / "ws")[1]["notes"]


def flips(content, count):
    for bit in np.random.RandomState(0).choice(8 * len(content), count, replace=False):
        yield content[: bit // 8] + bytes([content[bit // 8] ^ 1 << bit % 8]) + content[bit // 8 + 1 :]


def without_checksum(path):
    import pyarrow.parquet as pq

    if path.suffix == ".json":
        return json.dumps({key: one for key, one in json.loads(path.read_text()).items() if key != "checksum"}).encode()
    table = pq.ParquetFile(path).read()
    stamp = {"kfvision": table.schema.metadata[b"kfvision"]}
    pq.write_table(table.replace_schema_metadata(stamp), file := io.BytesIO(), compression="zstd")
    return file.getvalue()


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("name", ["manifest.parquet", "dataset.json"])
@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.long)])
def test_the_next_prepare_mends_a_damaged_dataset(tmp_path, name, has_checksum, count):
    def all_of(dataset):
        rows = [split.rows(range(len(split))) for split in dataset.splits("train", "val", "test")]
        facts = dataset.id, dataset.classes, dataset.split_sizes, dataset.form
        return facts, dataset.labels().to_pylist(), rows, list(dataset.test_originals())

    data, task = given_split(tmp_path / "data"), task_storing(32)
    dataset = prepared(task, data, tmp_path / "ws")[0]
    path, expected = dataset.store.local_path(name), all_of(dataset)
    sound = path.read_bytes() if has_checksum else without_checksum(path)
    for damaged in (b"", sound[: len(sound) // 2], *flips(sound, count)):
        path.write_bytes(damaged)
        assert all_of(prepared(task, data, tmp_path / "ws")[0]) == expected
        shutil.rmtree(tmp_path / "ws/snapshots")


@pytest.mark.shared_data
def test_of_real_photos_the_copies_are_confirmed_and_no_others(tmp_path):
    paths = sorted((SHARED_DATA / "flowers").glob("*/*.jpg"))[::4]
    files = {f"train/{path.parent.name}/{number}.jpg": path.read_bytes() for number, path in enumerate(paths)}
    copies = {key.replace("train", "test"): halved(files[key]) for at, key in enumerate(files) if at % 5 < 3}
    data = write_files(tmp_path / "data", files | copies)
    summary = prepared(load_task("classify-small", [], ""), data, tmp_path / "ws")[1]
    assert all(leak["path"].replace("train", "test") == leak["same_as"] for leak in summary["leaks"])
    assert len(copies) == 300 and summary["splits"]["train"] + summary["splits"]["val"] <= 500 - 0.98 * 300


@pytest.mark.shared_data
@pytest.mark.parametrize("colours", [OBJECT_COLOURS, OBJECT_COLOURS[:1]])
def test_of_scenes_before_a_real_photo_hardly_any_are_confirmed(tmp_path, colours):
    ground = Image.open(min((SHARED_DATA / "flowers/tulips").glob("*.jpg"))).resize((320, 240))
    taken = enumerate(scenes(300, ground, seed=11, noise=3, colours=colours))
    files = {f"{'ab'[at % 2]}/{at}.jpg": encoded(scene, "JPEG", quality=90) for at, scene in taken}
    summary = prepared(load_task("classify-small", [], ""), write_files(tmp_path / "data", files), tmp_path / "ws")[1]
    assert len(summary["near_duplicates"]) <= 3


@pytest.mark.long
def test_copies_are_found_among_thousands_of_scenes(tmp_path):
    taken = [encoded(scene, "BMP") for scene in scenes(5000, background("textured", (160, 120), 1), seed=12, noise=3)]
    files = {f"train/{'ab'[at % 2]}/{at}.bmp": scene for at, scene in enumerate(taken)}
    files |= {f"test/a/{at}.jpg": halved(taken[at]) for at in range(0, 5000, 50)}
    leaks = prepared(task_storing(120, "data.val_share=0"), write_files(tmp_path / "data", files), tmp_path / "ws")[1][
        "leaks"
    ]
    found = [leak for leak in leaks if leak["path"].split("/")[2][:-4] == leak["same_as"].split("/")[2][:-4]]
    assert len(found) >= 90 and len(leaks) - len(found) <= 0.01 * len(taken)
