"""A stand-in for KServe's controller in Standard mode. It makes the Deployment, and Kubernetes does the rest."""

from kfvision.identity import content_id

_NOT_THE_PODS = ("labels", "minReplicas", "maxReplicas", "deploymentStrategy")


def reconcile(api, service):
    metadata, predictor = service["metadata"], service["spec"]["predictor"]
    name = f"{metadata['name']}-predictor"
    labels = metadata["labels"] | predictor["labels"] | {"serving.kserve.io/inferenceservice": metadata["name"]}
    pod = {key: value for key, value in predictor.items() if key not in _NOT_THE_PODS}
    spec = {
        "selector": {"matchLabels": {"app": f"isvc.{name}"}},
        "strategy": predictor["deploymentStrategy"],
        "template": {
            "metadata": {"labels": labels | {"app": f"isvc.{name}"}, "annotations": metadata["annotations"]},
            "spec": pod,
        },
    }
    annotations = {"made-from": content_id(spec)}  # KServe also follows annotations, which raise no generation
    body = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "annotations": annotations}}
    if not (present := api.get("Deployment", name)):
        api.create("Deployment", service, body | {"spec": spec})
    elif not annotations.items() <= present["metadata"]["annotations"].items():
        present["metadata"]["annotations"] |= annotations
        api.call("PUT", "Deployment", name, present | {"spec": spec})
    api.set_status(service, {"address": {"url": f"http://{name}.{api.namespace}.svc.cluster.local"}})
