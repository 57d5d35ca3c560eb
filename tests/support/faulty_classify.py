"""The classify task, with a worker that is killed once among the features. KILL_ONCE names the file that notes it."""

import os
import signal
from pathlib import Path

from kfvision.storage import growing_table
from kfvision.tasks.classify.task import Classify
from kfvision.training import probing

if "RANK" in os.environ:
    growing_table._ADD_EVERY_S = 0  # so that a kill finds some stored
    probing._MEET_EVERY_S = 0  # so that the workers meet during the fit, as they do in a long one


class FaultyClassify(Classify):
    def method(self, classes):
        method, batches = super().method(classes), []
        predict = method.predict

        def predict_or_die(model, batch):
            batches.append(None)
            once = os.environ.get("KILL_ONCE")
            if once and os.environ.get("RANK") == "1" and len(batches) == 4 and not Path(once).exists():
                Path(once).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return predict(model, batch)

        method.predict = predict_or_die
        return method
