"""What a model saw in some pictures, in the form that drift compares. A bundle has those of its held-out data.

It holds hashes, features and predicted class names: no path, no label and no pixels.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.inference.bundle import REFERENCE, Bundle
from kfvision.inference.decision import Calibration, Decision, choose_threshold
from kfvision.inference.predictions import Seen
from kfvision.storage import Store
from kfvision.storage.records import read_table, write_table

MOST_SAMPLES = 2000

_KIND = "drift-reference"


class Sightings(NamedTuple):
    keys: list[bytes]
    features: NDArray[np.float16]  # a row for each
    traits: NDArray[np.float32]
    classes: list[list[str]]  # a name for each thing that was predicted

    @classmethod
    def of(cls, bundle: Bundle, seen: Mapping[bytes, Seen]) -> Self:
        """`seen` is not empty. decide.precision has no say, since it may change after the reference is written."""
        task, calibration = bundle.task, Calibration.read(bundle.store)
        decision = Decision(task, None, choose_threshold(task, calibration, None))
        claims = (task.claims(decision.apply(json.loads(one.prediction))) for one in seen.values())
        classes = [[claim["label"] for claim in own if claim.get("accepted", True)] for own in claims]
        features, traits = zip(*((one.features, one.traits) for one in seen.values()), strict=True)
        return cls(list(seen), np.stack(features), np.stack(traits), classes)

    @classmethod
    def read(cls, store: Store) -> Self:
        columns = read_table(store, REFERENCE, _KIND).to_pydict()
        features = np.stack([np.frombuffer(one, "<f2") for one in columns["features"]])
        return cls(columns["key"], features, np.array(columns["traits"], np.float32), columns["classes"])

    def take(self, rows: list[int]) -> "Sightings":
        keys, classes = [self.keys[row] for row in rows], [self.classes[row] for row in rows]
        return Sightings(keys, self.features[rows], self.traits[rows], classes)

    def write(self, store: Store) -> None:
        columns = {
            "key": pa.array(self.keys, pa.binary(32)),
            "features": pa.array([row.astype("<f2").tobytes() for row in self.features], pa.binary()),
            "traits": pa.array(self.traits.tolist(), pa.list_(pa.float32())),
            "classes": pa.array(self.classes, pa.list_(pa.string())),
        }
        write_table(store, REFERENCE, _KIND, pa.table(columns))
