"""A very small vision transformer with starting weights, so that a recipe has a probe."""

import timm
import torch
from safetensors.torch import save_file

NAME, OPTIONS = "vit_tiny_patch16_224", {"depth": 3, "embed_dim": 24}


def probing_keys(folder):
    torch.manual_seed(0)
    weights = folder / "vit.safetensors"
    save_file(timm.create_model(NAME, img_size=32, num_classes=0, **OPTIONS).state_dict(), weights)
    keys = [f"model.name={NAME}", f"model.options={OPTIONS}", f"model.pretrained={weights}", "data.size=32"]
    return [*keys, "model.probe=true", "model.mean_of_patches=true"]
