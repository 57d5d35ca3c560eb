"""Whether a training has left all that later steps need. If not, its workers write that again from the checkpoints."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from kfvision import progress
from kfvision.datasets.manifest import Dataset
from kfvision.release.bundle import FILES, RECORD, TRAINED_KEYS, WEIGHTS, Bundle, read_trained_keys
from kfvision.storage.formats import Damaged
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.folder import Job, TrainingFolder
from kfvision.training.starting_files import sha256_of_copy


def is_finished(folder: TrainingFolder, dataset: Dataset) -> bool:
    if folder.read_result() is None or not folder.bundle.exists(RECORD):
        return False
    try:
        bundle = Bundle(folder.bundle)
        bundle.verify()
    except Damaged:
        return False
    return _agrees_with_the_workspace(bundle, folder, dataset)


def reuse_or_reopen(folder: TrainingFolder, job: Job, dataset: Dataset) -> bool:
    """Whether it is finished. Call this with the training's lock."""
    if is_finished(folder, dataset):
        _mend_small_files(folder, job)
        return True
    if folder.bundle.exists(WEIGHTS) and not saved_steps(folder.checkpoints):
        _put_bundle_aside(folder)
    if folder.has_result():
        progress.note(f"The model or the result of training {job.id} is damaged or missing, so it is made again.")
        folder.delete_result()
    return False


def _put_bundle_aside(folder: TrainingFolder) -> None:
    """Training again may give other weights, as it does on a GPU."""
    files = {name: folder.bundle.read(name) for name in FILES if folder.bundle.exists(name)}
    aside = folder.store.child(f"bundle-{sha256_of_copy(files.values())[:8]}")
    for name, content in files.items():
        aside.write(name, content)
    progress.note(f"No checkpoint is left, so the training starts anew. Its earlier model is kept in {aside.uri}.")


def _agrees_with_the_workspace(bundle: Bundle, folder: TrainingFolder, dataset: Dataset) -> bool:
    """In a bundle from before checksums, only the weights show damage by themselves."""
    with suppress(Damaged):
        if bundle.recipe != folder.read_job().recipe:
            return False
    with suppress(Damaged):
        if not np.array_equal(read_trained_keys(bundle.store), read_trained_keys(folder.store)):
            return False
    return bundle.classes == dataset.classes


def _mend_small_files(folder: TrainingFolder, job: Job) -> None:
    try:
        folder.read_job()
    except Damaged:
        folder.write_job(replace(job, recipe=Bundle(folder.bundle).recipe))
    try:
        read_trained_keys(folder.store)
    except Damaged:
        folder.store.write(TRAINED_KEYS, folder.bundle.read(TRAINED_KEYS))
    if folder.read_status() is None:
        folder.write_status("finished", (folder.read_result() or {})["steps"], job.steps)
