"""Loads an MLflow model and predicts, as a program: `python -P package_probe.py MODEL REQUEST ANSWER`.

It must not import kfvision, so that MLflow finds the code that is packaged with the model.
"""

import base64
import gc
import json
import sys
from pathlib import Path


def answer(model: str, request_file: str, answer_file: str) -> None:
    """The request has a list for each column. Its first holds files, in base64."""
    import pandas as pd
    from mlflow.pyfunc import load_model

    request = json.loads(Path(request_file).read_bytes())
    files = next(iter(request))
    request[files] = [base64.b64decode(content) for content in request[files]]
    predictions = load_model(model, suppress_warnings=True).predict(pd.DataFrame(request))
    Path(answer_file).write_text(json.dumps(predictions), "utf-8")


if __name__ == "__main__":
    # The process is short. Searching the libraries' objects for garbage, here and at exit, would take much of its time.
    gc.disable()
    answer(*sys.argv[1:])
    gc.freeze()
    if not Path(sys.modules["kfvision"].__file__ or "").resolve().is_relative_to(Path(sys.argv[1]).resolve()):
        sys.exit("it lacks its own copy of kfvision's code")
