"""Public datasets are read rightly as they are downloaded, or with the keys that a question prints."""

import pytest

from dataset_writer import Writer
from kfvision.errors import InputError
from public_layouts import LAYOUTS
from remedies import offered
from right_samples import differences, read_samples

MOST_QUESTIONS = 2


def outcomes(layout, written, folder, keys=(), questions=0):
    """What is wrong at the end of each way through the questions, by the keys that lead there."""
    try:
        samples, _ = read_samples(folder, layout.recipe, keys)
    except InputError as error:
        if not questions or not offered(error):
            return {keys: f"refused: {error}"}
        ways = [outcomes(layout, written, folder, (*keys, *more), questions - 1) for more in offered(error)]
        return {keys: fault for way in ways for keys, fault in way.items()}
    if layout.any_names and layout.recipe == "detect":
        samples = with_the_written_class(written, samples)
    return {keys: differences(written, samples, layout.any_names)}


def with_the_written_class(written, samples):
    """Boxes of a single class may have any name."""
    (name,) = {name for one in written.samples.values() for name, _ in one.label}
    found = {name for one in samples.values() if isinstance(one.label, tuple) for name, _ in one.label}
    return {
        path: one._replace(label=tuple((name, at) for _, at in one.label))
        if len(found) == 1 and isinstance(one.label, tuple)
        else one
        for path, one in samples.items()
    }


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout_gives_its_right_samples(name, tmp_path):
    layout, written = LAYOUTS[name], Writer()
    layout.write(written)
    faults = outcomes(layout, written, written.save(tmp_path / "data"), questions=MOST_QUESTIONS * layout.may_ask)
    assert "" in faults.values(), "\n".join(f"{list(keys)}: {fault}" for keys, fault in faults.items())
