"""The chart's CronJob: `python -m kfvision_pipelines.scheduled_gc KEEP_DAYS`."""

import sys

from kfvision_pipelines import runtime
from kfvision_pipelines.cli.storage_commands import gc

if __name__ == "__main__":
    with runtime.step() as site:  # for the chart's settings, and so that a failure reaches the webhook
        print(gc(runtime.workspace_of("", site), float(sys.argv[1]), dry_run=False, trainings=[])[1])
