"""The chart's CronJob: `python -m kfvision_pipelines.scheduled_gc KEEP_DAYS`."""

import sys

from kfvision.gc.collect import collect
from kfvision_pipelines import runtime
from kfvision_pipelines.cli.summary import freed_space

if __name__ == "__main__":
    with runtime.step() as site:  # for the chart's settings, and so that a failure reaches the webhook
        workspace = runtime.workspace_of("", site)
        print(freed_space(collect(workspace, float(sys.argv[1]), False, []), workspace, dry_run=False))
