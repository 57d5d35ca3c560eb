"""The first process of a worker's pod. It runs torchrun for each attempt that the launcher orders.

So a group restarts without its pods being scheduled again, and none outlives its launcher for long.
"""

import argparse
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress

from kfvision.errors import KfvisionError
from kfvision.launch.kubernetes.rendezvous import RENDEZVOUS_PORT, Order, Rendezvous
from kfvision.launch.torchrun import Torchrun
from kfvision.storage import open_store
from kfvision.storage.retries import PATIENCE_VARIABLE, configured_deadline_s, retry_deadline
from kfvision.system.ca_bundle import trust_private_ca
from kfvision.training.training_folder import TrainingFolder

log = logging.getLogger("kfvision.pod")  # __name__ is "__main__" here

UID_VARIABLE = "KFVISION_POD_UID"
EXIT_MARGIN_S = 10  # from the end of the workers' time to save until their pod ends, whatever it is doing

_POLL_S = 1.0


class Pod:
    def __init__(self, training_uri: str, uid: str, workers: int, grace_s: float, orphan_after_s: float) -> None:
        self._folder = TrainingFolder(open_store(training_uri))
        self._workers, self._grace_s, self._orphan_after_s = workers, grace_s, orphan_after_s
        self._uid, self._rendezvous = uid, Rendezvous(self._folder.store)
        self._order, self._heard_at = Order(), time.monotonic()
        self._torchrun: Torchrun | None = None
        self._is_terminated = False

    def terminate(self, *_: object) -> None:
        self._is_terminated = True
        # A TrainJob's pods all have the longest grace period that the chart allows, so each keeps to its own.
        limit = threading.Timer(self._grace_s + EXIT_MARGIN_S, os._exit, [128 + signal.SIGTERM])
        limit.daemon = True
        limit.start()
        if self._torchrun:
            self._torchrun.ask_to_stop()  # at once: this process may be waiting for the storage

    def serve(self) -> int:
        """Gives the exit status. With 0 the job counts as done, and is not restarted."""
        attempt_done = None
        while not self._is_terminated:
            order = self._read_order()
            if self._is_orphan():
                log.info("No launcher has spoken for %g s, so this pod ends.", self._orphan_after_s)
                return 0
            if order.attempt != attempt_done and any(member.uid == self._uid for member in order.members):
                attempt_done = order.attempt
                if order.stop_within_s is None:
                    self._run(order)
                self._rendezvous.report_end(order.attempt, self._uid)
                if self._folder.read_result() is not None:
                    return 0
            else:
                time.sleep(_POLL_S)
        return 128 + signal.SIGTERM

    def _run(self, order: Order) -> None:
        place = [member.uid for member in order.members].index(self._uid)
        host, mine = order.members[0].address, order.members[place].address
        log.info("Attempt %s: node %s of %s, at %s.", order.attempt, place, len(order.members), mine)
        options = [
            f"--nnodes={len(order.members)}",
            f"--local-addr={mine}",
            f"--rdzv-id={order.attempt}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={f'[{host}]' if ':' in host else host}:{RENDEZVOUS_PORT}",
            f"--rdzv-conf=is_host={int(place == 0)},read_timeout=300",
        ]
        # The workers wait out an outage of the storage for as long as their launcher does.
        variables = {PATIENCE_VARIABLE: str(self._orphan_after_s)}
        self._torchrun = torchrun = Torchrun(self._folder, self._workers, options, variables)
        while not torchrun.has_ended(_POLL_S):
            latest = self._read_order()
            if self._is_terminated or self._is_orphan():
                torchrun.end(self._grace_s)
            elif latest.attempt != order.attempt or latest.stop_within_s is not None:
                torchrun.end(latest.stop_within_s or 0)
        if os.getpid() == 1:  # killed workers fall to a container's first process, which must reap them
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass

    def _read_order(self) -> Order:
        try:
            order = self._rendezvous.read()
        except KfvisionError as error:
            log.warning("%s Still trying.", error)
            return self._order
        if order not in (self._order, Order()):  # on NFS, a file that is being replaced can seem to be missing
            self._order, self._heard_at = order, time.monotonic()
        return self._order

    def _is_orphan(self) -> bool:
        return time.monotonic() - self._heard_at > self._orphan_after_s


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("training_uri")
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--grace-s", type=float, required=True)
    parser.add_argument("--orphan-after-s", type=float, required=True)
    trust_private_ca()
    options = parser.parse_args()
    try:
        pod = Pod(uid=os.environ[UID_VARIABLE], **vars(options))
        signal.signal(signal.SIGTERM, pod.terminate)
        with retry_deadline(configured_deadline_s(default=options.orphan_after_s)):
            return pod.serve()
    except KfvisionError as error:
        log.error("error: %s", error)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
