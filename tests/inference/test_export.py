import json

import numpy as np
import pytest
from PIL import Image

from helpers import SMALL_NET, kfvision_json, tiny_task, train_here
from kfvision.errors import KfvisionError
from kfvision.inference import export
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor


@pytest.mark.slow
def test_the_file_alone_gives_the_predictions_of_the_bundle(new_dataset, shapes, tmp_path):
    import onnxruntime

    bundle = train_here(tiny_task("train.epochs=5", "data.crop_share=0.8"), new_dataset()).folder.bundle
    said = kfvision_json("export", bundle.uri, "--output", tmp_path / "m.onnx")["export"]
    session = onnxruntime.InferenceSession(said["path"])
    notes = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    side, crop = notes["preprocessing"]["short_side"], notes["preprocessing"]["centre_crop"]
    paths, margin = sorted(shapes.glob("*/?0.png")), (side - crop) // 2  # these are square
    images = np.stack([Image.open(path).resize((side, side), Image.Resampling.BILINEAR) for path in paths])
    (shares,) = session.run(
        ["probabilities"], {"images": images[:, margin : margin + crop, margin : margin + crop].transpose(0, 3, 1, 2)}
    )
    predictions = list(Predictor(Bundle(bundle)).predict(path.read_bytes() for path in paths))
    assert [notes["classes"][number] for number in shares.argmax(1)] == [one["label"] for one in predictions]
    assert shares.max(1) == pytest.approx([one["score"] for one in predictions], abs=0.01)


def test_a_graph_that_differs_from_the_original_is_refused(new_dataset, monkeypatch):
    bundle, trace = Bundle(train_here(tiny_task(SMALL_NET), new_dataset()).folder.bundle), export._trace

    def trace_another(exportable, *rest):
        exportable.module.model.head.bias.data[0] += 1
        exportable.module.model._forward_pre_hooks.clear()
        return trace(exportable, *rest)

    monkeypatch.setattr(export, "_trace", trace_another)
    with pytest.raises(KfvisionError, match="outputs differ by"):
        export.to_onnx(bundle)
