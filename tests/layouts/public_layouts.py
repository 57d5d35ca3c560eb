"""Small datasets in the layouts of public ones, as they are downloaded. Each docstring states the right result."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from dataset_writer import ANY, HEIGHT, WIDTH, Sample, Writer, box, coco, dealt, of, pose, voc_xml


class Layout(NamedTuple):
    recipe: str
    write: Callable[[Writer], None]
    may_ask: bool  # the data leaves a choice open, so a question is a right answer
    any_names: bool  # the data gives its classes no names, or several


LAYOUTS = {}


def layout(recipe, may_ask=False, any_names=False):
    def add(write):
        LAYOUTS[write.__name__] = Layout(recipe, write, may_ask, any_names)
        return write

    return add


def _hash(value, digits):
    return hashlib.sha256(str(value).encode()).hexdigest()[:digits]


def _joined(separator, *cells):
    return separator.join(map(str, cells))


@layout("classify", may_ask=True)
def ham10000(data):
    """Kaggle's skin lesions. The class is in `dx`, and the two folders are parts of one download."""
    lines = ["lesion_id,image_id,dx,dx_type,age,sex,localization"]
    rows = dealt(["bkl", "mel", "nv"], train=10)
    for number, name, _ in rows:
        image, lesion = f"ISIC_{24305 + number:07}", (number - 1) // 6 * 3 + number % 3
        data.sample(f"HAM10000_images_part_{1 + (number > 15)}/{image}.jpg", name, group=ANY)
        patient = (
            40.0 + lesion * 5 % 35,
            ("male", "female")[lesion % 2],
            ("scalp", "back", "lower extremity")[lesion // 5],
        )
        lines.append(_joined(",", f"HAM_{lesion:07}", image, name, ("histo", "consensus")[lesion > 8], *patient))
    data.text("HAM10000_metadata.csv", lines)
    pixels = [_joined(",", *((number * 7 + at) % 256 for at in range(64)), number % 3) for number, _, _ in rows]
    data.text("hmnist_8_8_L.csv", [_joined(",", *(f"pixel{at:04}" for at in range(64)), "label"), *pixels])


@layout("classify")
def distracted_drivers(data):
    """State Farm's contest. The table and the folders agree on the classes, and the test images have no labels."""
    classes, lines = ["c0", "c1", "c2"], ["subject,classname,img"]
    for number, name, _ in dealt(classes, train=8):
        data.sample(f"imgs/train/{name}/img_{number * 37}.jpg", name, group=ANY)
        lines.append(f"p{2 + (number - 1) // 6:03},{name},img_{number * 37}.jpg")
    data.text("driver_imgs_list.csv", lines)
    unlabelled = [f"img_{number}.jpg" for number in range(1, 31)]
    for file in unlabelled:
        data.media(f"imgs/test/{file}")
    data.text("sample_submission.csv", [_joined(",", "img", *classes), *(f"{file},0.1,0.1,0.1" for file in unlabelled)])


@layout("classify")
def tiny_imagenet(data):
    """Folders give the classes of train, and a table those of val. The boxes are no classes, and test has no labels."""
    words = {"n01443537": "goldfish, Carassius auratus", "n01629819": "fire salamander", "n01641577": "bullfrog"}
    for name in words:
        for number in range(8):
            data.sample(f"train/{name}/images/{name}_{number}.JPEG", name)
        boxes = [_joined("\t", f"{name}_{number}.JPEG", *box(number * 17)) for number in range(8)]
        data.text(f"train/{name}/{name}_boxes.txt", boxes)
    lines = []
    for number, name, _ in dealt(words, val=4):
        data.sample(f"val/images/val_{number}.JPEG", name, "val")
        data.media(f"test/images/test_{number}.JPEG")
        lines.append(_joined("\t", f"val_{number}.JPEG", name, *box(number * 17)))
    data.text("val/val_annotations.txt", lines)
    data.text("wnids.txt", words)
    data.text("words.txt", ["n00001740\tentity", *(f"{name}\t{word}" for name, word in words.items())])


@layout("classify", may_ask=True, any_names=True)
def deepweeds(data):
    """A table of all labels lies beside five folds of three tables each. The splits of any one fold are right."""
    species = ["Chinee apple", "Lantana", "Negative"]
    rows = [(f"20170714-1420{number:02}-{number % 4}.jpg", name) for number, name, _ in dealt(species, train=10)]
    lines = [f"{file},{species.index(name)},{name}" for file, name in rows]
    data.text("labels/labels.csv", ["Filename,Label,Species", *lines])
    folds = [{} for _ in range(5)]
    for fold, samples in enumerate(folds):
        tables = {"train": [], "val": [], "test": []}
        for at, (file, name) in enumerate(rows):
            split = ("test", "val", "train", "train", "train")[(at + fold) % 5]
            data.media(f"images/{file}")
            samples[f"images/{file}"] = Sample(name, split)
            tables[split].append(f"{file},{species.index(name)}")
        for split, lines in tables.items():
            data.text(f"labels/{split}_subset{fold}.csv", ["Filename,Label", *lines])
    data.samples, *data.others = folds


@layout("classify", may_ask=True, any_names=True)
def oxford_pets(data):
    """The first number in a list's row is the breed. The trimaps are named as the photos, and are no samples."""
    breeds = {"Abyssinian": "1 1 1", "american_bulldog": "2 2 1", "beagle": "3 2 2", "Bengal": "4 1 2"}
    lists = {"train": [], "test": []}
    for number, breed, split in dealt(breeds, train=5, test=4):
        name = f"{breed}_{number}"
        data.sample(f"images/{name}.jpg", breed, split)
        data.media(f"annotations/trimaps/{name}.png")
        lists[split].append(f"{name} {breeds[breed]}")
        if split == "train":
            head = ("dog", "cat")[breed[0].isupper()], box(number)
            data.text(f"annotations/xmls/{name}.xml", voc_xml(f"{name}.jpg", [head]))
    data.media("images/beagle_99.jpg")  # in no list
    data.text("images/Abyssinian_1.mat", "MATLAB 5.0 MAT-file")
    data.text("annotations/trainval.txt", lists["train"])
    data.text("annotations/test.txt", lists["test"])
    comments = [
        "#Image CLASS-ID SPECIES BREED ID",
        "#ID: 1:4 Class ids",
        "#SPECIES: 1:Cat 2:Dog",
        "#Cats have capitals",
    ]
    data.text("annotations/list.txt", [*comments, *lists["train"], *lists["test"]])


@layout("classify")
def roboflow_multiclass(data):
    """Each split's folder has a table with a column of 0 and 1 for each class, and a space after each comma."""
    classes = ["Dead Egg", "Early Stage", "Late Stage"]
    for folder, split in (("train", "train"), ("valid", "val"), ("test", "test")):
        lines = [_joined(", ", "filename", *classes)]
        for number, name, _ in of(split, dealt(classes, train=6, val=2, test=2)):
            file = f"20220623_2258{number:02}_jpg.rf.{_hash(number, 32)}.jpg"
            data.sample(f"{folder}/{file}", name, split)
            lines.append(_joined(", ", file, *(int(name == one) for one in classes)))
        data.text(f"{folder}/_classes.csv", lines)
    data.text("README.dataset.txt", ["# Eggs > 2022-07-01", "License: CC BY 4.0"])
    data.text("README.roboflow.txt", ["Eggs - v1", "It has 30 images."])


@layout("classify")
def covid_radiography(data):
    """Each class's folder holds `images` and `masks` with the same file names. Only the former are samples."""
    top = "COVID-19_Radiography_Dataset"
    for name in ("COVID", "Lung_Opacity", "Normal", "Viral Pneumonia"):
        for number in range(1, 9):
            data.sample(f"{top}/{name}/images/{name}-{number}.png", name)
            data.media(f"{top}/{name}/masks/{name}-{number}.png")
        data.text(f"{top}/{name}.metadata.xlsx", "PK\3\4")
    data.text(f"{top}/README.md.txt", ["Chest X-rays, with masks of the lungs."])


@layout("detect")
def raccoons(data):
    """A repository for TensorFlow's detectors. VOC files and tables hold the same boxes, and two tables the splits."""
    tables = {"train": [], "test": []}
    for number, name, split in dealt(["raccoon"], train=16, test=4):
        file = f"raccoon-{number}.jpg"
        data.sample(f"images/{file}", ((name, box(number)),), split)
        data.text(f"annotations/raccoon-{number}.xml", voc_xml(file, [(name, box(number))]))
        tables[split].append(_joined(",", file, WIDTH, HEIGHT, name, *box(number)))
    for part, lines in (tables | {"raccoon": tables["train"] + tables["test"]}).items():
        data.text(f"data/{part}_labels.csv", ["filename,width,height,class,xmin,ymin,xmax,ymax", *lines])
    for path in ("data/train.record", "data/test.record", "training/output_inference_graph.pb"):
        data.text(path, "\0\1\2")
    data.text("training/object-detection.pbtxt", ["item {", "  id: 1", "  name: 'raccoon'", "}"])
    data.text("training/cloud.yml", ["trainingInput:", "  scaleTier: CUSTOM"])
    data.text("environment.yml", ["name: raccoons", "dependencies:", "- python=3.5"])


@layout("detect")
def steel_defects(data):
    """NEU-DET from Kaggle. Images lie in a folder for each class, and their VOC files in one for each split.

    The file of one training image lies among those of validation. That image may be on either side, or left out.
    """
    for at, name in enumerate(["crazing", "inclusion", "rolled-in_scale"]):
        for count in range(233, 244):
            folder, split = ("train", "train") if count <= 240 else ("validation", "val")
            stem, objects = f"{name}_{count}", ((name, box(count + at * 11)),)
            data.sample(f"NEU-DET/{folder}/images/{name}/{stem}.jpg", objects, split)
            folder = "validation" if stem == "crazing_240" else folder
            data.text(f"NEU-DET/{folder}/annotations/{stem}.xml", voc_xml(f"{stem}.jpg", objects))
    stray = "NEU-DET/train/images/crazing/crazing_240.jpg"
    data.others.append({path: one for path, one in data.samples.items() if path != stray})
    data.others.append(data.samples | {stray: data.samples[stray]._replace(split="val")})


@layout("detect")
def circuit_boards(data):
    """Peking University's PCB defects. The rotated photos have the names of the labelled ones, but not their boxes."""
    for at, folder in enumerate(["Missing_hole", "Mouse_bite", "Spur"]):
        stems = [f"{board:02}_{folder.lower()}_{shot:02}" for board in (1, 4) for shot in range(1, 5)]
        for number, stem in enumerate(stems, at * 8):
            objects = ((folder.lower(), box(number)),)
            data.sample(f"PCB_DATASET/images/{folder}/{stem}.jpg", objects, group=ANY)
            data.text(f"PCB_DATASET/Annotations/{folder}/{stem}.xml", voc_xml(f"{stem}.jpg", objects))
            data.media(f"PCB_DATASET/rotation/{folder}_rotation/{stem}.jpg")
        data.text(f"PCB_DATASET/rotation/{folder}_angles.txt", [f"{one}\t{n - 4}" for n, one in enumerate(stems)])
    for board in (1, 4):
        data.media(f"PCB_DATASET/PCB_USED/{board:02}.JPG")


@layout("detect", any_names=True)
def wheat_heads(data):
    """Kaggle's Global Wheat. A cell holds a whole box, and there is one class. The test images have no labels.

    Training images without a row show no wheat. The table does not say so, so they may also be left out.
    """
    lines = ["image_id,width,height,bbox,source"]
    for number in range(20):
        boxes = [box(number), box(number + 220)]
        data.sample(f"train/{_hash(number, 9)}.jpg", tuple(("wheat", one) for one in boxes))
        for left, top, right, bottom in boxes:
            cell = [float(value) for value in (left, top, right - left, bottom - top)]
            lines.append(f'{_hash(number, 9)},{WIDTH},{HEIGHT},"{cell}",{("usask_1", "arvalis_1")[number % 2]}')
    data.text("train.csv", lines)
    data.others.append(dict(data.samples))
    data.sample(f"train/{_hash(20, 9)}.jpg", ())
    unlabelled = [_hash(number, 9) for number in range(30, 33)]
    for name in unlabelled:
        data.media(f"test/{name}.jpg")
    data.text("sample_submission.csv", ["image_id,PredictionString", *(f"{name},1.0 0 0 50 50" for name in unlabelled)])


@layout("keypoints", may_ask=True)
def animal_poses(data):
    """AP-10K. Nine COCO files split the same images in three ways, and any one of those is right."""
    species = ["antelope", "bison"]
    rows = [(f"{number:012}.jpg", name, number) for number, name, _ in dealt(species, train=10)]
    ways = [{} for _ in range(3)]
    for way, samples in enumerate(ways, 1):
        parts = {"train": [], "val": [], "test": []}
        for file, name, number in rows:
            split = ("test", "val", "train", "train", "train")[(number + way) % 5]
            data.media(f"data/{file}")
            samples[f"data/{file}"] = Sample(((name, pose(number)),), split)
            parts[split].append((file, name, number))
        for split, part in parts.items():
            data.json(f"annotations/ap10k-{split}-split{way}.json", coco(part, species, with_joints=True))
    data.samples, *data.others = ways


@layout("video")
def jester(data):
    """Each clip is a numbered folder of frames. The tables have semicolons and no header, and test has no labels."""
    classes = ["Swiping Left", "Thumb Up", "No gesture"]
    tables = {"train": [], "val": [], "test": []}
    for number, name, split in dealt(classes, train=6, val=2, test=2):
        clip = number * 7 % 31
        data.frames(f"20bn-jester-v1/{clip}")
        tables[split].append(clip if split == "test" else f"{clip};{name}")
        if split != "test":
            data.samples[f"20bn-jester-v1/{clip}"] = Sample(name, split)
    for split, lines in tables.items():
        data.text(f"jester-v1-{split.replace('val', 'validation')}.csv", lines)
    data.text("jester-v1-labels.csv", classes)


@layout("video")
def deepfakes(data):
    """Kaggle's Deepfake Detection. One JSON object maps each file's name to its label, split and original."""
    about = {}
    for number in range(24):
        file, name = f"{_hash(number, 10)}.mp4", "FAKE" if number % 3 else "REAL"
        data.sample(f"train_sample_videos/{file}", name, group=ANY)
        original = f"{_hash(number // 3 * 3, 10)}.mp4" if name == "FAKE" else None
        about[file] = {"label": name, "split": "train", "original": original}
    data.json("train_sample_videos/metadata.json", about)
    unlabelled = [f"{_hash(number, 10)}.mp4" for number in range(30, 54)]
    for file in unlabelled:
        data.media(f"test_videos/{file}")
    data.text("sample_submission.csv", ["filename,label", *(f"{file},0" for file in unlabelled)])
