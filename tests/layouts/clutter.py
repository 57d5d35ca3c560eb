"""What gathers around a dataset in use. A person who opens the folder can tell each of these from the data.

Each kind writes into `new`, knows the dataset's media as `paths`, and draws its names and places from `random`.
"""

import json
from pathlib import PurePosixPath

from dataset_writer import Writer, box, coco, corner_lines, voc_xml, yolo_line
from labelled_sets import CLASSES

KINDS = {}


def kind(write):
    KINDS[write.__name__] = write
    return write


def add_clutter(data, name, random):
    """The dataset's own files stay as they are. Gives the paths that were added."""
    new = Writer()
    KINDS[name](new, [PurePosixPath(path) for path in data.samples], random, data)
    added = {path: content for path, content in new.files.items() if path not in data.files}
    data.files |= added
    return list(added)


def _somewhere(random, names, folders=("", "", "docs/", "misc/2024/")):
    return random.choice(folders) + random.choice(names.split())


def _some(paths, random):
    """All of them, or a part."""
    return sorted(random.sample(paths, random.choice([len(paths), len(paths), len(paths) // 2, 3])))


def _named(paths, random):
    """Tools write a file's path or only its name."""
    is_bare = random.random() < 0.5
    return [path.name if is_bare else str(path) for path in _some(paths, random)]


@kind
def notes(new, paths, random, _):
    folders = ("", "docs/", f"{paths[0].parent}/")
    lines = [f"{paths[0].name} is blurred, take it again", f"Ask Zoë about {paths[1].name}", "", "1. label the rest"]
    new.text(_somewhere(random, "notes.txt TODO.txt README.txt labelling_guide.txt train_notes.txt", folders), lines)
    new.text(_somewhere(random, "README.md LICENSE LICENSE.txt CITATION.cff"), "Copyright 2024, The Works\n")
    new.files[_somewhere(random, "liesmich.txt info.txt", folders)] = "Größe; Stück\r\n".encode("cp1252")
    new.text(_somewhere(random, "done.txt new.txt _SUCCESS", folders), "")


@kind
def logs(new, paths, random, _):
    epochs = [f"epoch {epoch} loss {1 / epoch:.3f}" for epoch in range(1, 9)]
    new.text(random.choice(["train.log", "log.txt", "train_log.txt", "logs/train.txt", "logs/val.txt"]), epochs)
    new.text(_somewhere(random, "results.csv history.csv"), ["epoch,train/loss,val/loss", "1,0.9,0.8", "2,0.5,0.6"])
    new.text(_somewhere(random, "metrics.jsonl log.json"), [json.dumps({"epoch": n, "loss": 0.5}) for n in range(4)])
    new.text(_somewhere(random, "loss.txt timings.txt"), [f"{step} {1 / step:.3f}" for step in range(1, 9)])
    new.text(_somewhere(random, "download_log.txt upload.log"), [f"{name} ok" for name in _named(paths, random)])


@kind
def configs(new, _, random, __):
    new.text(_somewhere(random, "config.yaml params.yaml"), "train:\n  epochs: 10\nval:\n  every: 2\nseed: 1\n")
    new.text(_somewhere(random, "args.yaml opt.yaml"), "task: detect\ndata: data.yaml\nval: true\nname: exp\n")
    new.text(_somewhere(random, "environment.yml"), "name: lab\ndependencies:\n  - python=3.11\n")
    new.json(_somewhere(random, "config.json dataset_info.json"), {"images": 16, "id2label": {"0": "nut", "1": "bolt"}})
    new.text(_somewhere(random, "camera.xml pom.xml"), '<?xml version="1.0"?>\n<camera><name>left</name></camera>\n')
    new.text("requirements.txt", ["numpy==2.0", "pillow"])


@kind
def tables_of_other_things(new, _, random, __):
    new.text(_somewhere(random, "prices.csv stock.csv"), ["sku,category,price", "1,bolt,0.10", "2,nut,0.05"])
    new.text(_somewhere(random, "class_counts.csv stats.csv"), ["label,count", "bolt,8", "nut,8"])
    new.text(_somewhere(random, "staff.tsv"), ["name\tshift", "Ann\tearly", "Bo\tlate"])
    new.text(_somewhere(random, "budget.xlsx"), "PK\3\4")


@kind
def tables_about_the_files(new, paths, random, _):
    sizes = [f"{name},128,64,{random.choice(['Canon', 'Nikon'])}" for name in _named(paths, random)]
    new.text(_somewhere(random, "exif.csv image_info.csv"), ["file,width,height,camera", *sizes])
    credits = [f"{name},{random.choice(['Ann', 'Bo'])}" for name in _named(paths, random)]
    new.text(_somewhere(random, "credits.csv attribution.csv"), ["image,photographer", *credits])


@kind
def lists_of_the_files(new, paths, random, _):
    sums = [f"{random.getrandbits(128):032x}  {name}" for name in _named(paths, random)]
    new.text(_somewhere(random, "md5sums.txt checksums.txt MD5SUMS"), sums)
    new.text(_somewhere(random, "files.txt blurred.txt to_check.txt"), _named(paths, random))


@kind
def predictions_as_tables(new, paths, random, _):
    folders = ("", "", "results/", "outputs/run1/")
    head = random.choice(["file,label,score", "image,prediction,confidence", "path,predicted_class,probability"])
    rows = [f"{name},{random.choice(CLASSES)},{random.random():.3f}" for name in _named(paths, random)]
    new.text(_somewhere(random, "predictions.csv test_predictions.csv resnet50.csv", folders), [head, *rows])
    rows = [f"{name},{random.choice(CLASSES)}" for name in _named(paths, random)]
    new.text(_somewhere(random, "submission.csv preds.csv val_preds.csv", folders), ["file,label", *rows])


@kind
def predictions_as_json(new, paths, random, _):
    folders = ("", "results/", "outputs/run1/")
    rows = [{"path": name, "label": random.choice(CLASSES), "score": 0.8} for name in _named(paths, random)]
    new.text(_somewhere(random, "predictions.jsonl scored.jsonl", folders), map(json.dumps, rows))
    results = [{"image_id": n, "category_id": 1, "bbox": [1, 2, 30, 40], "score": 0.7} for n in range(1, 9)]
    new.json(_somewhere(random, "coco_instances_results.json bbox.json", folders), results)


@kind
def predictions_as_coco(new, paths, random, _):
    rows = [(name, random.choice(CLASSES), 100 + at) for at, name in enumerate(_named(paths, random))]
    content = coco(rows, CLASSES, with_joints=random.random() < 0.5)
    for annotation in content["annotations"]:
        annotation["score"] = round(random.random(), 3)
    new.json(_somewhere(random, "predictions.json detections.json yolov8n.json", ("", "results/")), content)


@kind
def predictions_as_text(new, paths, random, _):
    folder = random.choice(["runs/detect/predict/labels", "runs/val/exp2/labels", "predictions", "output/labels"])
    has_scores = folder == "output/labels" or random.random() < 0.5
    for at, path in enumerate(_some(paths, random)):
        new.text(f"{folder}/{path.stem}.txt", [yolo_line(at % 2, 100 + at) + " 0.87" * has_scores])
        if folder.startswith("runs"):
            new.media(f"{folder.removesuffix('/labels')}/{path.name}")


@kind
def predictions_for_each_file(new, paths, random, _):
    folder, form = random.choice(["predictions", "results/pred", "inference_output"]), random.randrange(3)
    for at, path in enumerate(_some(paths, random)):
        if form == 0:
            new.text(f"{folder}/{path.stem}.xml", voc_xml(path.name, [("nut", box(100 + at))]))
        elif form == 1:
            new.text(f"{folder}/{path.stem}.txt", corner_lines(40 + at))
        else:
            new.json(f"{folder}/{path.stem}.json", {"z0": 50, "z1": -40, "uv": [[0.1, 0.3], [0.1, 0.7]]})


@kind
def previews(new, paths, random, _):
    folder = random.choice(["previews", "thumbnails", "thumbs/256", "vis", "overlays", f"{paths[0].parent}/thumbs"])
    keeps_folders = random.random() < 0.5
    for path in _some(paths, random):
        new.media(f"{folder}/{path if keeps_folders else path.name}")


@kind
def masks(new, paths, random, _):
    folder, keeps_folders = random.choice(["masks", "SegmentationClass", "depth", "gt_masks"]), random.random() < 0.5
    for path in _some(paths, random):
        below = path.parts[1:-1] if keeps_folders else ()
        new.media("/".join([folder, *below, f"{path.stem}.png"]))


@kind
def masks_beside_the_images(new, paths, random, _):
    ending = random.choice(["_mask.png", "_seg.png", ".mask.png", "_thumb.jpg"])
    for path in _some(paths, random):
        new.media(f"{path.parent}/{path.stem}{ending}")


@kind
def unlabelled_media(new, paths, random, _):
    folder = random.choice(["unlabelled", "to_label/week 12", "incoming", "raw/camera2"])
    for number in range(random.choice([2, 40])):
        new.media(f"{folder}/IMG_{number:04}{paths[0].suffix}")
    new.media(_somewhere(random, "logo.png confusion_matrix.png labels.jpg train_batch0.jpg"))


@kind
def second_copy(new, _, random, data):
    """Of the dataset, and of the clutter that is there by now."""
    folder = random.choice(["backup", "dataset", "parts - Copy", "download/parts", "2024-05-06"])
    new.files = {f"{folder}/{path}": content for path, content in data.files.items()}


@kind
def junk_of_systems(new, paths, random, data):
    for folder in {"", f"{paths[0].parent}/"}:
        for name in (".DS_Store", "Thumbs.db", "desktop.ini", "~$labels.csv", ".~lock.labels.csv#"):
            new.text(folder + name, "\0\0\0\1junk")
    for path in map(PurePosixPath, _some(list(data.files), random)):
        new.text(str("__MACOSX" / path.with_name(f"._{path.name}")), "\0\5\26\7")
        new.text(f"{path}:Zone.Identifier", "[ZoneTransfer]\r\nZoneId=3\r\n")
        checkpoint = path.parent / ".ipynb_checkpoints" / f"{path.stem}-checkpoint{path.suffix}"
        new.files[str(checkpoint)] = data.files[str(path)]
    new.media(f"{paths[0].parent}/@eaDir/{paths[0].name}/SYNOPHOTO_THUMB_M.jpg")
    new.media("System Volume Information/cache.jpg")
