"""The peer of time_to_accuracy.py: the script that people write with torchvision and timm.

    python benchmarks/plain_fine_tuning.py SETTINGS.json

It uses channels-last, a fused optimizer, a loading process, and bf16 where the CPU has it.
"""

import json
import sys
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

settings = json.loads(Path(sys.argv[1]).read_text())
side, ending = settings["side"], [transforms.ToTensor(), transforms.Normalize(*settings["statistics"])]
cutting = [transforms.RandomResizedCrop(side, (settings["min_area"], 1)), transforms.RandomHorizontalFlip()]
torch.manual_seed(settings["seed"])
photos = ImageFolder(settings["train"], transforms.Compose(cutting + ending))
batches = DataLoader(photos, settings["batch_size"], shuffle=True, num_workers=1, persistent_workers=True)

model = timm.create_model(
    settings["model"],
    pretrained=True,
    pretrained_cfg_overlay={"file": settings["weights"]},
    num_classes=len(photos.classes),
).to(memory_format=torch.channels_last)
for name in settings["frozen"]:
    model.get_submodule(name).requires_grad_(False)
model.train(not settings["keeps_statistics"])
if settings["zero_head"]:
    model.fc.weight.data.zero_(), model.fc.bias.data.zero_()
slow = [one for one in model.parameters() if one.ndim == 4]
quick = [one for one in model.parameters() if one.ndim < 4]  # the norms and the head
optimizer = torch.optim.AdamW([{"params": slow}, {"params": quick}], weight_decay=0.05, fused=True)
rates, steps = [settings["lr"], settings["lr"] * settings["quick_scale"]], settings["epochs"] * len(batches)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, steps, pct_start=0.15, **settings["cycle"])

for _ in range(settings["epochs"]):
    for images, classes in batches:
        with torch.autocast("cpu", enabled=settings["bf16"]):
            loss = torch.nn.functional.cross_entropy(model(images.to(memory_format=torch.channels_last)), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
torch.save(model.state_dict(), settings["result"])
