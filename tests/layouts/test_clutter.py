"""Unrelated files and folders never change the samples, labels, splits or groups that label files give."""

from random import Random

import pytest

from clutter import KINDS, add_clutter
from dataset_writer import Writer
from kfvision.errors import InputError
from labelled_sets import SETS
from remedies import offered
from right_samples import differences, read_samples

ROUNDS = 2


@pytest.mark.parametrize("name", SETS)
def test_clutter_changes_no_sample(tmp_path, name):
    """Each round deals all kinds of clutter to three copies of the dataset, so each kind meets each format."""
    recipe, write = SETS[name]
    for seed in range(ROUNDS):
        random = Random(f"{name} {seed}")
        kinds = random.sample(list(KINDS), len(KINDS))
        for hand in range(3):
            write(cluttered := Writer())
            added = {kind: add_clutter(cluttered, kind, random)[:3] for kind in kinds[hand::3]}
            folder = cluttered.save(tmp_path / f"{seed}-{hand}")
            try:
                samples, _ = read_samples(folder, recipe)
            except InputError as question:  # nothing tells a column `kind` from another table's column `camera`
                assert name == "table_that_does_not_say_labels" and "tables_about_the_files" in added, question
                (keys,) = [one for one in offered(question) if "parts.csv" not in one[0]]
                samples, _ = read_samples(folder, recipe, keys)
            assert not differences(cluttered, samples), added
