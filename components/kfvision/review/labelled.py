"""The labelled files of a review, read as training would take them."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from kfvision.data.labels.validation import BadLabel, LabelValidator, SourceImage, describe_findings
from kfvision.data.source.bad_share import check_bad_share
from kfvision.data.source.files import Found, Label, LabelledFile
from kfvision.errors import SourceChanged, printable
from kfvision.inference.batch import Outcome, PredictedFiles
from kfvision.media.images import UnreadableImage, upright_header
from kfvision.storage import Entry
from kfvision.storage.parallel import in_order
from kfvision.tasks.protocol import Task

log = logging.getLogger(__name__)

_READERS, _NAMED = 8, 5


class Labelled(NamedTuple):
    """Identical files are one of these, unless their labels conflict."""

    key: bytes
    label: Label
    entries: Sequence[Entry]
    group: int  # identical files share one, and so do those that the labels put together


def labelled_samples(reader: Task, found: Found, files: PredictedFiles, outcome: Outcome) -> tuple[list[Labelled], int]:
    """In the order of their keys, and the number of files that cannot be used."""
    bad = found.missing | {printable(entry.key): reason for entry, reason in outcome.errors.items()}
    copies: dict[bytes, list[LabelledFile]] = defaultdict(list)
    for file in _settled(reader, [file for file in found.files if file.entry in outcome.questions], files):
        if isinstance(file.label, BadLabel):
            bad[printable(file.entry.key)] = str(file.label)
        else:
            copies[outcome.questions[file.entry].key].append(file)
    faults = [{"path": path, "reason": reason} for path, reason in sorted(bad.items())]
    total, paths = len(found.files) + len(found.missing), (file.entry.key for file in found.files)
    check_bad_share(faults, total, paths, reader.recipe.data, files.source.store.uri)
    for fault in faults[:_NAMED]:
        log.warning("Not reviewed: %(path)s: %(reason)s", fault)

    copies = dict(sorted(copies.items()))
    samples = []
    for (key, own), group in zip(copies.items(), _groups(copies).tolist(), strict=True):
        if (merged := reader.merge_labels([file.label for file in own])) is None:
            samples += [Labelled(key, file.label, [file.entry], group) for file in own]
        else:
            entries = [file.entry for file in sorted(own, key=lambda file: file.label != merged)]
            samples.append(Labelled(key, merged, entries, group))
    return samples, len(bad)


def read_again(files: PredictedFiles, entry: Entry) -> bytes:
    """A file that has been predicted."""
    content = files.read(entry)
    if isinstance(content, UnreadableImage):
        raise SourceChanged(files.source.store.uri_of(entry.key))
    return content


def _settled(reader: Task, readable: Sequence[LabelledFile], files: PredictedFiles) -> Iterator[LabelledFile]:
    """Only a task that checks a label against its image needs the files."""
    if type(reader).settle_label is Task.settle_label or reader.timeline():
        yield from readable
        return
    validator = LabelValidator(reader.settle_label)
    headers = in_order(lambda file: upright_header(read_again(files, file.entry)), readable, _READERS)
    for file, header in zip(readable, headers, strict=True):
        yield file._replace(label=validator.validate(file.label, SourceImage(*header), printable(file.entry.key)))
    for line in describe_findings(validator.findings):
        log.info("%s", line)


def _groups(copies: Mapping[bytes, Sequence[LabelledFile]]) -> NDArray[np.int32]:
    """A number for each key. Two groups that share a file are one."""
    firsts: dict[str, int] = {}
    links = [
        (at, at if file.group is None else firsts.setdefault(file.group, at))
        for at, own in enumerate(copies.values())
        for file in own
    ]
    graph = sparse.coo_array((np.ones(len(links)), np.transpose(links)), (len(copies), len(copies)))
    numbers: NDArray[np.int32] = connected_components(graph, directed=False)[1]
    return numbers
