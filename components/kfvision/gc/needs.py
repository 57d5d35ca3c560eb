"""What registered models, recent runs and unfinished runs need."""

from dataclasses import dataclass, field

from kfvision.datasets.source_index import source_id
from kfvision.gc.inventory import DAY_S, Item
from kfvision.release.registrations import REGISTERED, registered_trainings, registration_mark
from kfvision.workspace import ENDED, Workspace

_SILENT_RUN_S = DAY_S  # a run that never said that it ended counts as dead after so long a silence
_SILENT_TRAINING_S = 3600


@dataclass
class Needs:
    snapshots: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    datasets: set[str] = field(default_factory=set)
    trainings: set[str] = field(default_factory=set)
    checkpoints: set[str] = field(default_factory=set)  # the trainings that keep theirs
    starting_weights: set[str] = field(default_factory=set)
    unfinished: list[str] = field(default_factory=list)
    is_preparing: bool = False  # such a run may come to use any shard or dataset


def find_needs(workspace: Workspace, snapshots: list[Item], trainings: list[Item], keep_s: float) -> Needs:
    """The registry is asked last, so a run that ends meanwhile is seen either as unfinished or as registered."""
    needs, in_use = Needs(), set()
    jobs = {item.name: item.record("job.json", "training") for item in trainings}
    trained_lately = {jobs[item.name].get("dataset_id") for item in trainings if item.age_s < _SILENT_RUN_S} - {None}
    for item in snapshots:
        dataset = item.record("dataset.json", "snapshot").get("id")
        is_unfinished = not item.has(ENDED) and (item.age_s < _SILENT_RUN_S or dataset in trained_lately)
        if is_unfinished:
            needs.unfinished.append(f"snapshots/{item.name}")
            needs.is_preparing |= dataset is None
            in_use.add(dataset)
        if is_unfinished or item.age_s < keep_s:
            needs.snapshots.add(item.name)
            needs.datasets.update([dataset] if dataset else [])
            if record := item.record("snapshot.json", "snapshot"):
                needs.sources.update(filter(None, (source_id(record["source"]), record["archive"])))

    registered, here = registered_trainings(workspace), registration_mark()
    needs.datasets.update(registered.values())
    for item in trainings:
        job, state = jobs[item.name], item.record("status.json", "training").get("state")
        if is_running := state in ("starting", "running") and item.age_s < _SILENT_TRAINING_S:
            needs.unfinished.append(f"trainings/{item.name}")
        marks = {key.partition("/")[2] for key in item.files if key.startswith(f"{item.name}/{REGISTERED}")}
        if is_running or item.age_s < keep_s or (job and job["dataset_id"] in in_use):
            needs.checkpoints.add(item.name)
        elif item.name not in registered and not marks - {here}:  # of another registry, nothing is known
            continue
        needs.trainings.add(item.name)
        if job:
            needs.datasets.add(job["dataset_id"])
        if job.get("start"):
            needs.starting_weights.add(job["start"]["key"].rpartition("/")[0])
    return needs
