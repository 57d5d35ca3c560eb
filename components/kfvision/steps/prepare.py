"""Decodes one part of a snapshot's new files into shards."""

from kfvision import progress
from kfvision.data.prepared.ingest import Ingest
from kfvision.data.prepared.snapshot import Snapshot
from kfvision.steps import StepResult
from kfvision.storage.records import read_sound_record, write_record


def prepare(part_uri: str) -> StepResult:
    snapshot, part = Snapshot.open_part(part_uri)
    if read_sound_record(snapshot.store, f"part-{part}.json", "snapshot") is None:
        files = [pending.file for pending in snapshot.read_files(f"pending-{part}")]
        ingest = Ingest(snapshot, len(files))
        with progress.Bar("Preparing", len(files), "videos" if snapshot.form.is_video else "images") as bar:
            snapshot.write_files(f"read-{part}", ingest.run(files, bar.advance))
        write_record(snapshot.store, f"part-{part}.json", "snapshot", {"decoded": ingest.decoded})
    return StepResult(snapshot.store.uri, {})
