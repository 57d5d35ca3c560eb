"""The later steps of a prediction in parts: each part, the table, and the check for drift."""

import logging

from kfvision.reports.gallery import Gallery, write_gallery
from kfvision.steps import StepResult, predict
from kfvision.steps.drift import NoReference, drift
from kfvision.steps.predict_plan import KIND, Plan, check_is_free
from kfvision.storage.records import read_sound_record, write_record

log = logging.getLogger(__name__)

_TABLE = "table.json"


def predict_part(plan: Plan, number: int) -> None:
    if not plan.parts:
        log.info("There is nothing to predict.")
    elif plan.detector:  # its boxes are not stored, so this pod, which has the GPU, does it all
        write_table(plan)
    else:
        key = f"part-{number}.json"
        is_first_try = not plan.store.exists(key)
        write_record(plan.store, key, KIND, {"predicted": None})  # an interrupted try cannot say what it has stored
        workspace = plan.workspace.store.uri
        counts = predict.predict_part(plan.model, plan.data, workspace, number, plan.parts, plan.overrides, plan.boxes)
        log.info("This part has {predicted:,} predicted, {reused:,} reused and {failed:,} failed.".format(**counts))
        if is_first_try:
            write_record(plan.store, key, KIND, {"predicted": counts["predicted"]})


def write_table(plan: Plan) -> StepResult:
    """Its counts are those of the whole run."""
    earlier = read_sound_record(plan.store, _TABLE, KIND)
    if earlier and earlier["batch"]:
        return StepResult(plan.output, earlier)
    if not earlier:  # else the table may be this run's own
        check_is_free(plan.output, plan.if_exists)
        write_record(plan.store, _TABLE, KIND, {"batch": None})
    workspace = plan.workspace.store.uri
    result = predict.predict(plan.model, plan.data, plan.output, workspace, plan.overrides, plan.boxes, plan.detector)

    batch = result.summary["batch"]
    records = (read_sound_record(plan.store, f"part-{number}.json", KIND) for number in range(plan.parts))
    by_parts = [record["predicted"] for record in records if record]
    answered, predicted = batch["predicted"] + batch["reused"], batch["predicted"] + sum(filter(None, by_parts))
    if earlier or None in by_parts:
        predicted = max(predicted, answered - plan.stored)
    predicted = min(predicted, answered)
    summary = {"batch": batch | {"predicted": predicted, "reused": answered - predicted}}
    write_record(plan.store, _TABLE, KIND, summary)
    return StepResult(result.uri, summary)


def check_drift(plan: Plan, run_id: str = "") -> StepResult:
    """Gives a page in any case. Where nothing was compared, the summary's `drift` is None, and the page says why."""
    if not plan.drift_level:
        return _unchecked(plan, "drift_level is 0.")
    workspace = plan.workspace.store.uri
    try:
        return drift(plan.model, plan.data, workspace, plan.overrides, plan.drift_level, run_id)
    except NoReference as error:
        return _unchecked(plan, str(error))


def _unchecked(plan: Plan, cause: str) -> StepResult:
    log.warning("Drift was not checked: %s", cause)
    gallery = Gallery("Drift", "Drift was not checked.", "doubtful", [cause], heading="", cards=[])
    return StepResult(write_gallery(plan.workspace, gallery), {"drift": None})
