"""KFP retries a step whatever its error. A training that has given up is not started again by such a retry."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kfvision.cluster.site import Site
from kfvision.errors import KfvisionError, Unavailable, error_of
from kfvision.storage import Store
from kfvision.storage.formats import read_record, write_record


@contextmanager
def giving_up_once(training: Store, site: Site) -> Iterator[None]:
    key = f"cluster/gave-up-{site.owner['uid'] if site.owner else 'alone'}.json"
    if site.is_a_retry and training.exists(key):
        record = read_record(training, key, "training")
        raise error_of(record["exit_status"], record["message"])
    training.delete(key)  # a person who retries the run starts at 0 again
    try:
        yield
    except KfvisionError as error:
        if not isinstance(error, Unavailable):
            with suppress(KfvisionError):
                write_record(training, key, "training", {"message": str(error), "exit_status": error.exit_status})
        raise
