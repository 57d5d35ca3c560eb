"""What the formats with one label file for each image share: which of those files count, and for which image."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from kfvision.data.labels.names import NearestNames
from kfvision.data.labels.nearby import folder_of, no_one_image, settle_ties, upwards
from kfvision.data.labels.paths import split_of_folder
from kfvision.data.labels.reading import Malformed
from kfvision.data.labels.split_lists import Declared
from kfvision.data.labels.strays import is_second_best, without_strays
from kfvision.data.source.beside import left_out
from kfvision.data.source.files import Found, Label, LabelledFile
from kfvision.errors import printable
from kfvision.storage import Entry

Pairs = dict[Entry, Sequence[Entry]]  # each label file with the images that its name fits


def pair(label_files: Iterable[Entry], images_of: Callable[[Entry], Sequence[Entry]]) -> Pairs:
    by_folder: dict[str, Pairs] = defaultdict(dict)
    for entry in label_files:
        by_folder[folder_of(entry)][entry] = images_of(entry)
    return {entry: images for pairs in by_folder.values() for entry, images in settle_ties(pairs).items()}


def by_stated_name(own: Sequence[Entry], name: str, label_file: Entry, names: NearestNames) -> Sequence[Entry]:
    """For a file whose `own` name fits no one image. That comes first: a renamed pair keeps the old name inside."""
    (stated,) = names.find_each([(name, split_of_folder(label_file))], label_file)
    return [one for one in own if one in stated] or own or stated


def in_label_folders(entries: Iterable[Entry], is_label: Callable[[Entry], object]) -> list[Entry]:
    """Captions and other sidecars have the images' names too, but lie in a folder that has no label file."""
    entries = list(entries)
    folders: set[str] = set()
    for entry in entries:
        if folder_of(entry) not in folders and is_label(entry):
            folders.add(folder_of(entry))
    return [entry for entry in entries if folder_of(entry) in folders]


def with_images(pairs: Pairs) -> list[Entry]:
    return [entry for entry, images in pairs.items() if images]


def without_stray_pairs(pairs: Pairs, notes: list[str]) -> Pairs:
    return {entry: pairs[entry] for entry in without_strays(pairs, notes, usable=with_images(pairs))}


def without_rivals(pairs: Pairs, notes: list[str], rank: Callable[[Entry], int] = lambda entry: 0) -> Pairs:
    """Of several folders that label one image, only the best count. The format's `rank` comes first."""
    by_image = defaultdict(list)
    for entry, images in pairs.items():
        if len(images) == 1:
            by_image[images[0]].append(entry)
    beaten = set()
    for rivals in (entries for entries in by_image.values() if len(entries) > 1):
        ranks = {
            folder_of(one): (rank(one), not is_second_best(folder_of(one)), bool(split_of_folder(one)))
            for one in reversed(rivals)
        }
        highest = max(ranks.values())
        best = {folder for folder in ranks if ranks[folder] == highest}
        best = {folder for folder in best if not folder or best.isdisjoint(upwards(folder)[1:])}
        beaten |= {one for one in rivals if folder_of(one) not in best}
    return _without(pairs, beaten, "label files whose image has one in a likelier folder", notes)


def read_pairs(
    pairs: Pairs, declared: Declared, read: Callable[[Entry], Label], found: Found
) -> list[tuple[str, LabelledFile]]:
    """The declared images' labels, each after a pattern for its folder's label files. Faults go to `found.missing`."""
    kept = {entry: [one for one in images if declared.has(one, entry)] for entry, images in pairs.items()}
    undeclared = {entry for entry, images in pairs.items() if images and not kept[entry]}
    note_undeclared({one.key for entry in undeclared for one in pairs[entry]}, found)
    folders = {folder_of(entry) for entry, images in kept.items() if images}
    apart = {entry for entry, images in pairs.items() if folders and not images and folder_of(entry) not in folders}
    parts, labelled_by = [], dict[tuple[str, Entry], Entry]()
    for entry, images in _without(kept, apart, "label files whose images are not there", found.notes).items():
        if entry in undeclared:
            continue
        folder, lost = folder_of(entry), entry
        try:
            if len(images) != 1:
                raise Malformed(no_one_image(images))
            if (other := labelled_by.setdefault((folder, images[0]), entry)) != entry:
                raise Malformed(f"its image {images[0].key} has the label file {other.key} too")
            lost = images[0]
            pattern = f"{folder or '.'}/*{posixpath.splitext(entry.key)[1]}"
            parts.append((pattern, LabelledFile(images[0], read(entry), declared.split_of(images[0], entry))))
        except Malformed as error:
            found.missing[printable(lost.key)] = printable(f"in {entry.key}, {error}")
    return parts


def images_in(pairs: Pairs) -> set[Entry]:
    return {image for images in pairs.values() for image in images}


def note_undeclared(keys: set[str], found: Found) -> None:
    if keys:
        found.notes.append(left_out("labelled images that the lists of the splits or data.yaml do not name", keys))
        found.noted |= keys


def _without(pairs: Mapping[Entry, Sequence[Entry]], entries: set[Entry], what: str, notes: list[str]) -> Pairs:
    if entries:
        notes.append(left_out(what, [entry.key for entry in entries]))
    return {entry: images for entry, images in pairs.items() if entry not in entries}
