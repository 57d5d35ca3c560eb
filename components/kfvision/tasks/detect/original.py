"""The checkpoints of Salience-DETR's authors. A class's row in them is its id, so some rows have no class."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kfvision.recipe.schema import Recipe
from kfvision.tasks.objects.annotations import clean_name
from kfvision.tasks.original import NO_CLASS, Converted, Misfit, Original, Renamings, names_of_rows, renamed

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = "_classes_"
# Constants, and a second name for the proposals' class head.
_UNUSED = re.compile(
    rf"{_NAMES}|position_embedding\.dim_t[xy]|transformer\.(\w+_filter_ratio|encoder\.enhance_mcsp\..*)"
)
_BY_CLASS = re.compile(r"class_codes|(proposal_classes|decoder\.class_heads\.\d+)\.layers\.(weight|bias)")
_ENCODER, _DECODER = r"^(encoder\.layers\.\d+)", r"^(decoder\.layers\.\d+)"
_RENAMINGS: Renamings = (
    (r"^neck\.convs\.", "mapper."),
    (r"^denoising_generator\.label_encoder\.weight$", "class_codes"),
    (r"^transformer\.", ""),
    (r"^level_embeds$", "level_codes"),
    (r"^alpha$", "salience.modulation"),
    (r"^tgt_embed\.weight$", "queries"),
    (r"^enc_output\.", "projection.0."),
    (r"^enc_output_norm\.", "projection.1."),
    (r"^enc_mask_predictor\.layer1\.", "salience.embed."),
    (r"^enc_mask_predictor\.layer2\.", "salience.rate."),
    # Our perceptrons count their activations as layers.
    (r"(_head(\.\d+)?\.layers)\.(\d+)\.", lambda at: f"{at[1]}.{2 * int(at[3])}."),
    (r"^encoder_class_head\.", "proposal_classes.layers."),
    (r"^encoder_bbox_head\.", "proposal_boxes."),
    (r"^decoder\.class_head\.(\d+)\.", r"decoder.class_heads.\1.layers."),
    (r"^decoder\.bbox_head\.", "decoder.box_heads."),
    (r"^decoder\.ref_point_head\.layers\.", "decoder.position."),
    (rf"{_ENCODER}\.pre_attention\.", r"\1.among."),
    (rf"{_ENCODER}\.self_attn\.", r"\1.into."),
    (rf"{_ENCODER}\.pre_norm\.", r"\1.norms.0."),
    (rf"{_ENCODER}\.norm([12])\.", r"\1.norms.\2."),
    (rf"{_DECODER}\.self_attn\.", r"\1.among."),
    (rf"{_DECODER}\.cross_attn\.", r"\1.into."),
    (rf"{_DECODER}\.norm2\.", r"\1.norms.0."),  # their second comes first
    (rf"{_DECODER}\.norm1\.", r"\1.norms.1."),
    (rf"{_DECODER}\.norm3\.", r"\1.norms.2."),
    (r"\.sampling_offsets\.", ".offsets."),
    (r"\.attention_weights\.", ".weights."),
    (r"\.value_proj\.", ".value."),
    (r"\.out(put)?_proj\.", ".output."),
    (r"\.linear1\.", ".feed_forward.0."),
    (r"\.linear2\.", ".feed_forward.2."),
    (r"^neck\.lateral_convs\.", "fusion.laterals."),
    (r"^neck\.layer_blocks\.", "fusion.top_down."),
    (r"^neck\.downsample_blocks\.", "fusion.strided."),
    (r"^neck\.pan_blocks\.", "fusion.bottom_up."),
    (r"^(fusion\.\w+\.\d+)\.conv1\.", r"\1.deep.0."),
    (r"^(fusion\.\w+\.\d+)\.conv2\.", r"\1.shallow."),
    (r"\.bottlenecks\.(\d+)\.", lambda at: f".deep.{int(at[1]) + 1}."),
    (r"^(fusion\..*)\.conv1\.", r"\1.wide."),
    (r"^(fusion\..*)\.conv2\.", r"\1.narrow."),
    (r"\.se_module\.conv_mask\.", ".pooling."),
    (r"\.se_module\.se_module\.", ".gate."),
)


def _convert(tensors: Mapping[str, Tensor], recipe: Recipe, names: Sequence[str] | None) -> Converted:
    used = {name: tensor for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}
    ours = _reshaped(renamed(used, _RENAMINGS))
    count = len(ours["class_codes"])
    by_row = names_of_rows(count, names, _stored_names(tensors, count) or _coco_names())
    ids = {clean_name(name): row for row, name in enumerate(by_row) if name != NO_CLASS}
    if not ids:
        raise Misfit(f"would have no class, since each row is named '{NO_CLASS}'. Name some with --classes.")
    classes, spare = sorted(ids), sorted(set(range(len(by_row))).difference(ids.values()))
    if spare:  # a token's rank follows from its best row, with a class or without
        for part in ("weight", "bias"):
            ours[f"spare_classes.layers.{part}"] = ours[f"proposal_classes.layers.{part}"][spare]
    rows = [ids[name] for name in classes]
    ours |= {name: tensor[rows] for name, tensor in ours.items() if _BY_CLASS.fullmatch(name)}
    network = {"model.queries": len(ours["queries"])}
    return Converted(ours, classes, network, {"model.spare_classes": len(spare), "data.category_ids": ids})


def _reshaped(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    import torch

    tables = [tensors.pop(f"encoder.background_embedding.{axis}_embed.weight") for axis in ("col", "row")]
    ours = {"encoder.background": torch.stack(tables)}
    for name, tensor in tensors.items():
        layer, is_joined, part = name.partition(".in_proj_")
        if is_joined:
            query, key, value = tensor.tensor_split(3)
            ours |= {f"{layer}.query_key.{part}": torch.cat([query, key]), f"{layer}.value.{part}": value}
        else:  # their gates are convolutions with a kernel of one
            ours[name] = tensor.flatten(1) if tensor.ndim == 4 and re.search(r"\.(pooling|gate)\.", name) else tensor
    return ours


def _stored_names(tensors: Mapping[str, Tensor], rows: int) -> list[str]:
    """Their trainer stores the code points, with -1 after each name. It names no row past the data's last id."""
    points = tensors[_NAMES].tolist() if _NAMES in tensors else []
    names = "".join(chr(max(point, 0)) for point in points).split("\0")[:-1]
    return names and names + [NO_CLASS] * (rows - len(names))


def _coco_names() -> list[str]:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return [NO_CLASS if name in ("__background__", "N/A") else name for name in names]


SALIENCE_DETR = Original("Salience-DETR", "salience-detr-coco", "apache-2.0", True, "transformer.alpha", _convert)
