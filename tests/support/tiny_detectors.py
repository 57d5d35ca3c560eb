"""Checkpoints of transformers' detectors with a tiny size and random weights, saved as those on the hub are."""

import copy

import torch

from synthetic_boxes import write_scenes
from tiny_tasks import Tiny

LABELS = ("person", "Red", "car", "blue")  # the generated scenes have red, green and blue boxes

_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1], "layer_type": "basic"}
_STAGES = {"out_features": ["stage2", "stage3", "stage4"]}
_TRANSFORMER = {
    "d_model": 32,
    "num_queries": 12,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "dropout": 0.0,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
_REAL_TIME = _TRANSFORMER | {
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [16, 16, 32],
    "decoder_in_channels": [32, 32, 32],
    "num_denoising": 6,
    "anchor_image_size": [96, 96],
}
_HGNET = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 8, 16, 16],
    "stage_mid_channels": [8] * 4,
    "stage_out_channels": [8, 16, 16, 32],
    "hidden_sizes": [8, 16, 16, 32],
    "stage_num_blocks": [1] * 4,
    "stage_numb_of_layers": [1] * 4,
    **_STAGES,
}
_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_WINDOWED = {
    "d_model": 32,
    "num_queries": 12,
    "decoder_layers": 2,
    "decoder_ffn_dim": 32,
    "group_detr": 2,
    "dropout": 0.0,
    "decoder_self_attention_heads": 2,
    "decoder_cross_attention_heads": 2,
}
_FITTED, _SQUARE = {"shortest_edge": 96, "longest_edge": 128}, {"height": 96, "width": 96}

# By model type: its settings, its image processor, and that one's size.
KINDS = {
    "detr": (_TRANSFORMER | {"backbone_config": {"model_type": "resnet", **_RESNET}}, "Detr", _FITTED),
    "conditional_detr": (
        _TRANSFORMER | {"backbone_config": {"model_type": "resnet", **_RESNET}},
        "ConditionalDetr",
        _FITTED,
    ),
    "deformable_detr": (
        _TRANSFORMER | {"backbone_config": {"model_type": "resnet", **_RESNET, **_STAGES}},
        "DeformableDetr",
        _FITTED,
    ),
    "yolos": (_VIT | {"intermediate_size": 32, "image_size": [96, 128], "num_detection_tokens": 12}, "Yolos", _FITTED),
    "rt_detr": (
        _REAL_TIME | {"backbone_config": {"model_type": "rt_detr_resnet", **_RESNET, **_STAGES}},
        "RTDetr",
        _SQUARE,
    ),
    "rt_detr_v2": (
        _REAL_TIME | {"backbone_config": {"model_type": "rt_detr_resnet", **_RESNET, **_STAGES}},
        "RTDetr",
        _SQUARE,
    ),
    "d_fine": (_REAL_TIME | {"backbone_config": _HGNET, "max_num_bins": 8, "lqe_hidden_dim": 8}, "RTDetr", _SQUARE),
    "rf_detr": (
        _WINDOWED
        | {
            "backbone_config": {
                "model_type": "rf_detr_dinov2",
                **_VIT,
                "image_size": 96,
                "patch_size": 16,
                "num_windows": 2,
                "out_features": ["stage1", "stage2"],
            }
        },
        "RfDetr",
        _SQUARE,
    ),
}


def write_detector(kind, folder, labels=LABELS, seed=0, **own_settings):
    import transformers

    settings, processor, size = KINDS[kind]
    names = {"id2label": dict(enumerate(labels)), "label2id": {name: row for row, name in enumerate(labels)}}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings | own_settings), **names)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModelForObjectDetection.from_config(config)
        # New models have many zeros and tiny weights, with which all queries would answer alike.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
        # Without statistics that fit, the features fade away in the encoder, and all places tie.
        if norms := [layer for layer in model.eval().modules() if isinstance(layer, torch.nn.BatchNorm2d)]:
            for layer in norms:
                layer.reset_parameters()
                layer.train().momentum = None
            model(pixel_values=torch.nn.functional.interpolate(torch.rand(8, 3, 6, 6), (96, 96)))
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(size=size).save_pretrained(folder)
    return folder


def tiny_detector(kind, folder):
    settings = f"model.name=hf-hub:{write_detector(kind, folder)}", "data.size=96", "data.max_size=128"
    learning = "optimizer.layer_decay=1", "optimizer.clip_norm=10"
    without_noise = ("model.options.num_denoising=0",) * ("num_denoising" in KINDS[kind][0])
    without_noise += ("model.options.weight_loss_ddf=0",) * (kind == "d_fine")  # a mean over a worker's images
    return Tiny(
        "detect-pretrained", (*settings, *learning), lambda data: write_scenes(data, 30), "boxes", without_noise
    )
