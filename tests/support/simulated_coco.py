"""Seeded COCO truths with noisy detections of them, in pycocotools' form and in ours."""

import contextlib
import io

import numpy as np
import pyarrow as pa

from kfvision.tasks.keypoints.skeleton import COCO_SIGMAS


def simulate(seed, images, classes, detections, has_joints=False):
    """Sizes span the three bands. Places are whole or half pixels and scores have two digits, so there are ties."""
    random, truths, found = np.random.RandomState(seed), [], []
    for image in range(images):
        own = [
            _truth(random, image, classes, has_joints) for _ in range(random.geometric(0.3 if has_joints else 0.12) - 1)
        ]
        truths += own
        for _ in range(random.randint(detections + 1) if seed % 2 else detections):
            is_near = own and random.rand() < 0.35
            near = own[random.randint(len(own))] if is_near else _truth(random, image, classes, has_joints)
            noise = random.rand() * 0.15 * min(near["bbox"][2:])
            one = {
                "image_id": image,
                "category_id": near["category_id"],
                "score": round(random.rand() ** (1 if is_near else 3), 2),
            }
            if has_joints:
                points = np.reshape(near["places"], (-1, 2)) + random.randn(17, 2) * noise
                found.append(one | {"keypoints": np.column_stack([points, np.ones(17)]).ravel().tolist()})
            else:
                found.append(
                    one | {"bbox": (abs(np.round(2 * (near["bbox"] + random.randn(4) * noise))) / 2 + 0.5).tolist()}
                )
    content = {
        "images": [{"id": image} for image in range(images)],
        "annotations": [one | {"id": number} for number, one in enumerate(truths, 1)],
        "categories": [{"id": number} for number in range(classes)],
    }
    return content, found


def _truth(random, image, classes, has_joints):
    box = [
        *random.randint(0, 300, 2).tolist(),
        *(2 ** random.uniform(3, 8) * random.uniform(0.7, 1.4, 2)).round().tolist(),
    ]
    one = {
        "image_id": image,
        "category_id": int(classes * random.rand() ** 2),
        "bbox": box,
        "iscrowd": int(random.rand() < 0.05),
    }
    one["area"] = (
        random.choice([32**2, 96**2]).item() if random.rand() < 0.05 else box[2] * box[3] * random.uniform(0.3, 1)
    )
    if has_joints:
        places, seen = box[:2] + random.rand(17, 2) * box[2:], random.randint(3, size=17) * (random.rand() < 0.8)
        keypoints = np.column_stack([places * (seen > 0)[:, None], seen]).ravel().tolist()
        one |= {"places": places.tolist(), "keypoints": keypoints, "num_keypoints": int(np.count_nonzero(seen))}
    return one


def in_our_form(content, found):
    """Each image's prediction and label."""
    kind = "persons" if any("keypoints" in one for one in content["annotations"]) else "boxes"
    pairs = {image["id"]: ({kind: []}, {"objects": []}) for image in content["images"]}
    for one in content["annotations"]:
        ours = _object(one) | {"area": one["area"]} | ({"crowd": True} if one["iscrowd"] else {})
        if "joints" in ours:
            ours["joints"] = {name: [*at, COCO_SIGMAS[name]] for name, at in ours["joints"].items() if at[2]}
        pairs[one["image_id"]][1]["objects"].append(ours)
    for one in found:
        pairs[one["image_id"]][0][kind].append(_object(one) | {"score": one["score"]})
    return list(pairs.values())


def _object(one):
    ours = {"label": str(one["category_id"])}
    if "bbox" in one:
        left, top, width, height = one["bbox"]
        ours["box"] = [left, top, left + width, top + height]
    if "keypoints" in one:
        ours["joints"] = dict(zip(COCO_SIGMAS, np.reshape(one["keypoints"], (-1, 3)).tolist(), strict=True))
    return ours


def scores_of(task, pairs):
    return pa.Table.from_pylist([task.score(*pair) for pair in pairs])


def by_pycocotools(content, found, kind, sigmas=None):
    """Its summary, which is in the order of our `metric_names`. -1 stands for a band with no truth."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = content | {"info": {}}
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes([dict(one) for one in found]), kind)
        if sigmas:
            evaluation.params.kpt_oks_sigmas = np.array(sigmas)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()
