"""Loading processes are forked. obstore hangs in a child whose parent has used it."""

import subprocess
import sys

import pytest

from kfvision.storage import open_store

# A new interpreter, since this one has long used obstore.
SCRIPT = """
import multiprocessing, sys, threading
from concurrent.futures import ThreadPoolExecutor
from kfvision.storage import open_store, s3_bucket

store = open_store(sys.argv[1])

def load():
    with ThreadPoolExecutor(64) as threads:
        assert list(threads.map(lambda at: store.read_range("shard", at, 1)[0], range(64))) == list(range(64))
    assert store.entry("shard").size == len(store.read("shard")) == 64

{parent}
child = multiprocessing.get_context("fork").Process(target=load, daemon=True)
with s3_bucket._making:  # as another thread may hold it
    child.start()
child.join(60)
assert child.exitcode == 0, child.exitcode
assert store.read_range("last", 0, 1) == b"!"
"""

A_WORKERS_OWN_REQUESTS = """
with store.lock("lock"), store.writing("checkpoint") as path:
    path.write_bytes(bytes(9 * 2**20))
with store.reading("checkpoint"):
    store.write("status", store.read("last"))
assert store.exists("status") and store.is_folder() and list(store.walk()) and list(store.walk_dated())
store.delete("status")
"""


@pytest.mark.parametrize(
    ("parent", "client"),
    [('store.read_range("last", 0, 1), store.read("last")', "Boto3"), (A_WORKERS_OWN_REQUESTS, "object_store")],
    ids=["after obstore", "after a worker's own requests"],
)
def test_a_forked_process_reads_on_connections_of_its_own(s3_root, proxy, parent, client):
    open_store(s3_root).write("shard", bytes(range(64)))
    open_store(s3_root).write("last", b"!")
    subprocess.run([sys.executable, "-c", SCRIPT.format(parent=parent), s3_root], check=True, timeout=120)
    childs = [one for one in proxy.requests if one.method != "PUT" and one.path.endswith("/shard")]
    assert [one.client for one in childs if "Range" in one.headers] == [client] * 64
    assert not {one.connection for one in childs} & {one.connection for one in proxy.requests if one not in childs}
