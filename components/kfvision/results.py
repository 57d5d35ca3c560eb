"""What the calls of `kfvision.api` return: the parts of the commands' JSON, as typed attributes.

A key that a later release adds, or that only some tasks have, is still there as `part["key"]` and in `to_dict()`.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict

Metrics = dict[str, float]
PerClass = dict[str, dict[str, int | float]]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return self.model_dump(mode="json", exclude_unset=True)

    def __contains__(self, key: str) -> bool:
        return key in self.to_dict()

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]


class LeftOut(Part):
    path: str
    reason: str


class DatasetSummary(Part):
    id: str
    task: str
    layout: str
    classes: list[str]
    splits: dict[str, int]
    given_splits: list[str]
    negatives: dict[str, int]
    processed: int
    quarantined: list[LeftOut]
    notes: list[str]


class RetrainSummary(Part):
    changed: int
    min_changed: int
    skipped: bool


class Selected(Part):
    step: int
    weights: str


class ProbeSummary(Part):
    features: str
    computed: int
    reused: int
    seconds: float


class BudgetSummary(Part):
    minutes: float
    steps: int
    limited_by: str  # budget, epochs, max_steps, or overhead if the budget is too short for any step
    note: str


class TrainingSummary(Part):
    id: str
    bundle: str
    steps: int
    reused: bool
    resumed_from_step: int
    stopped_early: bool
    restarts: int
    probe: ProbeSummary | None = None
    budget: BudgetSummary | None = None
    selected: Selected
    val_metrics: dict[str, int | float]  # with the number of `samples`
    samples_per_second: float
    workers: int
    device: str
    weights_sha256: str


class EvaluationSummary(Part):
    samples: int
    trained_on: int
    unreadable: list[LeftOut]


class UnseenSummary(Part):
    samples: int
    metrics: Metrics
    per_class: PerClass


class GateSummary(Part):
    promoted: bool
    outcome: str
    reason: str
    champion: int | None
    reused: bool
    overrule: str | None
    comparison: dict[str, Any] | None


class VersionSummary(Part):
    name: str
    version: int
    reused: bool


class DecisionSummary(Part):
    precision: float | None  # None: this is a detector's default threshold
    threshold: float | None  # None: no score reaches the precision
    val_precision: float | None
    val_recall: float | None
    note: str


class Action(Part):
    kind: str
    title: str
    text: str
    command: str | None


class Deployment(Part):
    url: str
    version: int
    name: str
    namespace: str


class DeployResult(Part):
    deployment: Deployment


class PrepareResult(Part):
    dataset: DatasetSummary
    preview: str
    retrain: RetrainSummary | None = None


class TrainResult(PrepareResult):
    training: TrainingSummary


class RunResult(TrainResult):
    metrics: Metrics
    per_class: PerClass
    evaluation: EvaluationSummary
    gate: GateSummary
    model: VersionSummary
    decision: DecisionSummary | None
    baseline: Metrics | None
    warnings: list[str]
    actions: list[Action]
    scores: str
    report: str
    deployment: Deployment | None = None


class ImportSummary(Part):
    original: str
    source: str
    sha256: str
    licence: str
    allows_commerce: bool | None  # None: only the licence's own text can say
    classes: list[str]
    start_with: dict[str, Any]  # the overrides that start a training from it


class ImportResult(Part):
    model: VersionSummary | None  # neither for weights that only start a training
    bundle: str | None
    imported: ImportSummary


class EvaluateResult(Part):
    metrics: Metrics
    per_class: PerClass
    evaluation: EvaluationSummary
    unseen: UnseenSummary


class BatchSummary(Part):
    predicted: int
    failed: int
    reused: int
    output: str


class PredictResult(Part):
    batch: BatchSummary


class DriftSummary(Part):
    drifted: bool
    p_value: float
    samples: int
    text: str
    tests: list[dict[str, Any]]
    least_alike: list[dict[str, Any]]
    page: str


class DriftResult(Part):
    drift: DriftSummary


class Suggestion(Part):
    path: str
    score: float


class RoundSummary(Part):
    tool: str
    output: str
    folder: str
    steps: list[str]
    page: str


class SuggestResult(Part):
    suggestions: list[Suggestion]
    round: RoundSummary


class Suspect(Part):
    path: str
    label: str | list[str] | None  # a list for multilabel; None for a box that is missing
    suggested: str | list[str] | None  # None for a box that should not be there
    score: float


class ReviewSummary(Part):
    suspects: list[Suspect]
    likely_wrong: int
    text: str
    page: str


class ReviewResult(Part):
    review: ReviewSummary


class ListedVersion(Part):
    name: str
    version: int
    aliases: list[str]
    metrics: Metrics


class ModelsResult(Part):
    models: list[ListedVersion]


class ComparisonSummary(Part):
    outcome: str  # of the second model: better, worse, undecided or not_compared
    reason: str
    samples: int


class CompareResult(Part):
    comparison: ComparisonSummary
    recipe_changes: dict[str, dict[str, Any]]
