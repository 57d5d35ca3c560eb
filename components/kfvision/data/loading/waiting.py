"""Why a worker waits for data: the slowest stage of each step's loading takes the blame for that step's wait."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a launcher needs no torch
    from kfvision.data.loading.processes import PackedStep

NOTEWORTHY_SHARE = 0.1
START = "the start of the loaders, which a longer training would not notice."


def slowest_stage(parcel: "PackedStep", in_worker_s: float, is_dali: bool) -> str:
    """As the end of a sentence, with a remedy."""
    if parcel.reading_s > max(parcel.working_s, in_worker_s):
        if not parcel.from_afar:
            return "reading from this node's disk. Use a faster one, or lower data.stored_size."
        if parcel.is_cache_full:
            return (
                "reading from the workspace, since the cache has no room for all shards. Give it more local "
                "disk (KFVISION_CACHE and KFVISION_CACHE_GB; on a cluster, worker.cacheGb), or lower data.stored_size."
            )
        return "reading from the workspace, before the cache had filled."
    if parcel.lacks_shared_memory:
        return "sending batches through a pipe, since /dev/shm is full. Give it more room, as with --shm-size."
    if parcel.working_s > in_worker_s:
        work = "planning the samples" if is_dali else "planning and decoding the samples"
        return f"{work}. Give each worker more CPUs, or lower data.stored_size."
    if is_dali:
        return "decoding with DALI. Give each worker more CPUs, lower data.stored_size, or try data.loader=torch."
    return "copying and mixing batches on the device."


def describe_wait(share: float, cause: str) -> str:
    return f"{share:.0%} of the steps' time went to waiting for data" + (f", mostly for {cause}" if cause else "")
