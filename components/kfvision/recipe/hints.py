"""What to tell someone who has typed a key that does not exist.

Keys are compared by their words, because the nearest spelling is mostly another key altogether: `data.classes` is
spelt like `data.size`. A wrong suggestion costs more than none, so every word of the typed name must be accounted for.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache

KeyPath = tuple[str, ...]

_SAME_WORDS = {
    "class": "category",
    "column": "col field key",
    "image": "img video file filename photo",
    "dir": "directory folder",
    "share": "fraction frac ratio pct percent percentage proportion",
    "val": "valid validation eval",
    "step": "iter iteration",
    "exclude": "excluded ignore ignored skip remove filter",
    "map": "mapping",
    "train": "training trainer",
    "optimizer": "optim opt",
    "schedule": "scheduler sched",
    "augment": "augmentation aug transform",
    "checkpoint": "ckpt",
    "data": "dataset",
    "stop": "stopping",
    "gradient": "grad",
}
_FILLERS = frozenset({"num", "n", "number", "of", "use", "enable", "total", "base", "initial", "random"})

# What other tools call a key.
_OTHER_NAMES = {
    "data.drop_classes": "drop drop_labels exclude_classes exclude_labels",
    "data.merge_classes": "merge combine_classes rename rename_classes remap class_map label_map merge_labels",
    "data.group_column": "group group_by",
    "data.path_column": "image_column image_path_column id_column",
    "data.label_column": "label target target_column class_column",
    "data.root": "image_root image_dir image_path root_dir base_path",
    "data.delimiter": "sep delim separator csv_sep csv_delimiter",
    "data.text_encoding": "charset csv_encoding",
    "data.val_share": "val_split val_size",
    "data.test_share": "test_split test_size",
    "data.exclude": "exclude_dirs exclude_images exclude_paths exclude_patterns",
    "data.format": "data_type layout label_format annotation_format",
    "data.size": "image_size input_size crop_size imgsz resolution resize height",
    "data.frame_rate": "fps",
    "data.clip_frames": "frames clip_len clip_length",
    "data.frame_interval": "data_stride frame_stride sampling_rate",
    "data.joints": "keypoints keypoint_names joint_names",
    "data.flip_pairs": "flip_idx",
    "data.limbs": "skeleton",
    "model.name": "model arch architecture backbone model_type",
    "model.pretrained": "model_weights pretrained_weights load_from",
    "model.options": "model_kwargs model_args dropout drop_rate drop_path drop_path_rate",
    "model.freeze": "freeze_layers freeze_backbone",
    "model.detections": "max_det max_detections",
    "train.epochs": "max_epochs",
    "train.max_steps": "train_steps",
    "train.batch_size": "batch bs",
    "train.accumulate": "gradient_accumulation gradient_accumulation_steps accumulation_steps accumulate_grad_batches",
    "train.precision": "amp fp16 bf16 half mixed_precision",
    "train.resume_from": "resume",
    "train.device": "accelerator",
    "optimizer.name": "optimizer optimizer_type",
    "optimizer.lr": "learning_rate lr0",
    "optimizer.weight_decay": "wd",
    "optimizer.clip_norm": "gradient_clip gradient_clip_val clip_grad_norm max_grad_norm",
    "optimizer.options": "optimizer_kwargs optimizer_args betas eps nesterov",
    "schedule.name": "schedule lr_schedule schedule_type",
    "schedule.warmup_epochs": "train_warmup schedule_warmup",
    "loss.label_smoothing": "smoothing",
    "mix.mixup_alpha": "mixup",
    "mix.cutmix_alpha": "cutmix",
    "ema.decay": "ema",
    "augment.flip": "hflip horizontal_flip fliplr mirror",
    "select.metric": "monitor",
    "early_stop.patience": "early_stop",
    "early_stop.min_gain": "min_delta",
    "checkpoint.every_steps": "save_steps",
    "checkpoint.every_epochs": "save_period",
    "checkpoint.keep": "save_top_k save_total_limit",
    "gate.floors": "min_accuracy gate_threshold",
}
# What other tools have a key for, and no recipe does.
_NOT_KEYS = {
    "The classes come from the data.": "num_classes nc class_names",
    "The classes come from the data. Did you mean 'data.drop_classes', which lists those to leave out?": (
        "classes keep_classes include_classes"
    ),
    "The data is no part of a recipe: give it with --data.": "data data_path data_dir data_uri train_dir val_dir",
    "Give the number of GPUs with --procs, and of machines with --nodes.": "gpus devices nodes world_size",
    "The number of loading processes follows from the cores.": "workers",
    "Results go into the workspace: give it with --workspace.": "output output_dir save_dir work_dir workspace",
    "Train is what data.val_share and data.test_share leave.": "train_split train_share train_size",
}
# These mean something else in each section.
_VAGUE = "name size width weights decay steps metric step options keep unit heads groups scale crop window warmup"
_LEAST_LIKENESS = 0.8


def meant_keys(path: KeyPath, keys: Sequence[KeyPath]) -> list[str]:
    """The keys that a wrong one may stand for, the likeliest first. Its last parts may be a mapping's own."""
    own = {".".join(key): key[-1] for key in keys}
    others = {key: names for key, names in _OTHER_NAMES.items() if key in own}
    known = {word for text in (*own, *_OTHER_NAMES.values(), *_NOT_KEYS.values()) for word in _words(text)}
    for end in range(len(path), min(len(path), 2) - 1, -1):
        section, name = _corrected(path[: end - 1], known), _corrected(path[end - 1 : end], known)
        for names in (own, others):
            fitting = [key for key in names if any(_fits(section, name, key, one) for one in names[key].split())]
            if fitting:
                return [key for key in fitting if section & _words(key.rpartition(".")[0])] or fitting
    return []


def advice_on(path: KeyPath) -> str | None:
    """For a setting that is not a recipe's to make."""
    typed = {_joined("_".join(path)), _joined(path[-1])}
    return next((text for text, names in _NOT_KEYS.items() if typed.intersection(map(_joined, names.split()))), None)


def _fits(section: frozenset[str], name: frozenset[str], key: str, key_name: str) -> bool:
    wanted, home = _words(key_name), _words(key.rpartition(".")[0])
    if key_name in _VAGUE.split() and (section or home) and not home & (section | name):
        return False
    return bool(name & wanted) and wanted <= section | name and name <= wanted | home


def _corrected(parts: Iterable[str], known: Collection[str]) -> frozenset[str]:
    """Their words, with slips of the finger put right, and with `batchsize` taken apart."""
    words = set[str]()
    for word in _words("_".join(parts)):
        halves = (_words(f"{word[:at]}_{word[at:]}") for at in range(2, len(word) - 1))
        if word in known or len(word) > 30:
            words.add(word)
        elif pair := next((pair for pair in halves if all(half in known for half in pair)), None):
            words |= pair
        else:
            close = difflib.get_close_matches(word, known, cutoff=_LEAST_LIKENESS)
            words.add(next((one for one in close if one[0] == word[0]), word))  # a slip rarely hits the first letter
    return frozenset(words)


def _words(text: str) -> frozenset[str]:
    return frozenset(_in_order(text)) - _FILLERS


def _joined(text: str) -> str:
    """`num_classes` counts the classes, and so keeps its filler."""
    words = _in_order(text)
    return "".join(word for word in words if word not in _FILLERS or "class" in words)


def _in_order(text: str) -> list[str]:
    words = re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower())
    singular = (re.sub(r"(?<=ss)es$|(?<=[a-z]{2}[^s])s$", "", re.sub(r"ies$", "y", word)) for word in words)
    return [_usual_words().get(word, word) for word in singular]


@cache
def _usual_words() -> dict[str, str]:
    return {other: usual for usual, others in _SAME_WORDS.items() for other in others.split()}
