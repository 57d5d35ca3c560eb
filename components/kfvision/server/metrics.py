"""What /metrics shows. No label comes from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.model = Info("kfvision_model", "The version that answers.", registry=own)
        self.behind_alias = Gauge("kfvision_behind_alias", "1 while the alias cannot be followed.", registry=own)
        self.requests = Counter("kfvision_requests", "Requests that have ended.", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "kfvision_request_seconds", "Time to answer.", ["route"], registry=own, buckets=_SECONDS
        )
        self.files = Counter("kfvision_files", "Images or videos.", ["name", "version", "outcome"], registry=own)
        self.batch_files = Histogram(
            "kfvision_batch_files", "Files in a batch.", registry=own, buckets=(1, 2, 4, 8, 16, 32)
        )
        self.held_bytes = Gauge("kfvision_queue_bytes", "What requests hold of --queue-mib.", registry=own)
        self.kept = Counter("kfvision_kept_files", "Files that were chosen to be kept.", ["outcome"], registry=own)
