"""What the first step does on a cluster, before any GPU is asked for."""

from kfvision.errors import InputError
from kfvision.launch.kubernetes.doctor import run_checks
from kfvision.launch.kubernetes.site import Site
from kfvision.launch.preflight import check_cluster_devices, check_determinism
from kfvision.launch.spec import count_workers
from kfvision.steps.deploy import check_can_deploy
from kfvision.tasks.protocol import Task


def check_site(site: Site, task: Task, data: str, workspace: str, nodes: int, gpus_per_node: int) -> None:
    count_workers(task, nodes, gpus_per_node)
    check_determinism(task, has_cuda=lambda: gpus_per_node > 0 and "nvidia" in site.settings.gpu_resource)
    check_cluster_devices(task, gpus_per_node, site.settings.gpu_resource)
    checks = run_checks(site, workspace, data, nodes, gpus_per_node, task.recipe.name, task.recipe.faults.grace_s)
    failures = [check.message for check in checks if not check.ok]
    if failures:
        raise InputError("\n".join(dict.fromkeys(failures)))
    if task.recipe.deploy.target == "kserve":
        check_can_deploy(site, task.recipe.name, workspace)
