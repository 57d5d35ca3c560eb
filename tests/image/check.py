"""Runs a mounted image as a locked-down pod would: `check.py ROOT INSPECT_JSON`.

build_and_run.sh calls it as root, in new mount, network, PID, IPC and UTS namespaces. `buildah run` has no read-only
root, so this does a runtime's work itself.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

UID = 54321
QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}

INSPECT = """
import getpass, importlib.metadata, json, os, pwd, shutil, socket, ssl, sys
import kfvision_pipelines.cli.main, mlflow, torch

def is_compiled(module):
    return not module.get("__cached__") or os.path.exists(module["__cached__"])

print(json.dumps({
    "user": getpass.getuser(),
    "known_uids": [entry.pw_uid for entry in pwd.getpwall()],
    "interfaces": [name for _, name in socket.if_nameindex()],
    "read_only": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
    "programs": {name: shutil.which(name) for name in ("sh", "python3", "kfvision", "mlflow")},
    "authorities": len(ssl.create_default_context().get_ca_certs()),
    "uncompiled": [name for name, module in list(sys.modules.items()) if not is_compiled(vars(module))],
    "packages": {package.name: package.version for package in importlib.metadata.distributions()},
}))
"""

SERVE = """
import pathlib, subprocess, time, requests
with subprocess.Popen(["kfvision", "serve", "models:/digits@champion"]) as server:
    photo = min(pathlib.Path("kfvision-workspace/examples").rglob("7/*.png"))
    while server.poll() is None:
        try:
            answer = requests.post("http://127.0.0.1:8000/predict", photo.read_bytes())
            answer.raise_for_status()
            print(answer.text)
            server.terminate()
            server.wait()
        except requests.RequestException:
            time.sleep(1)
raise SystemExit(server.returncode)
"""


def mount(*arguments: str | Path) -> None:
    subprocess.run(["mount", *arguments], check=True)


def enter(root: Path) -> None:
    """Leaves /tmp writable, and the 64 MB of /dev/shm that every container gets."""
    socket.sethostname("pod")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name, text in {"hosts": "127.0.0.1 localhost pod\n", "resolv.conf": ""}.items():
        (root / "etc" / name).unlink(missing_ok=True)
        (root / "etc" / name).write_text(text)
    mount("--bind", "-o", "ro,nosuid", root, root)
    mount("-t", "proc", "proc", root / "proc")
    mount("-t", "sysfs", "-o", "ro", "sysfs", root / "sys")
    mount("-t", "tmpfs", "tmpfs", root / "tmp")
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", root / "dev")
    for device in ("null", "zero", "random", "urandom"):
        (root / "dev" / device).touch()
        mount("--bind", f"/dev/{device}", root / "dev" / device)
    (root / "dev/shm").mkdir()
    mount("-t", "tmpfs", "-o", "size=64m", "tmpfs", root / "dev/shm")
    os.chroot(root)


def run(config: dict, *command: str) -> str:
    return subprocess.run(
        command,
        env=dict(variable.split("=", 1) for variable in config["Env"]) | QUIET,
        cwd=config["WorkingDir"],
        user=UID,
        group=UID,
        extra_groups=[],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=900,
    ).stdout


def check_contents(config: dict) -> None:
    assert config["User"] == "1000" and not config.get("Entrypoint"), config
    found = json.loads(run(config, "python3", "-c", INSPECT))
    assert UID not in found["known_uids"] and found["interfaces"] == ["lo"] and found["read_only"], found
    assert all(found["programs"].values()), found["programs"]
    assert found["authorities"], "no CA certificates"
    assert not found["uncompiled"], found["uncompiled"]

    packages = {name.lower().replace("_", "-"): version for name, version in found["packages"].items()}
    unwanted = {"hatchling", "hypothesis", "mypy", "nvidia-dali-cuda120", "pytest", "ruff", "torchao"} & packages.keys()
    assert not unwanted, unwanted
    pins = Path("/usr/src/kfvision/requirements.lock").read_text().split()
    unpinned = {name for name, version in packages.items() if f"{name}=={version}" not in pins}
    assert unpinned == {"kfvision", "pip"}, unpinned
    run(config, "mlflow", "--version")


def check_training(config: dict) -> None:
    start = time.monotonic()
    result = json.loads(run(config, "kfvision", "run", "digits", "--json"))
    top1, version = result["metrics"]["top1"], result["model"]["version"]
    print(f"As uid {UID}: top-1 {top1:.4f}, version {version}, in {time.monotonic() - start:.0f} s")
    assert top1 >= 0.96 and version == 1, result


def check_serving(config: dict) -> None:
    answer = json.loads(run(config, "python3", "-c", SERVE))
    assert answer["model"]["version"] == 1 and answer["predictions"][0]["label"] == "7", answer


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("This changes mounts and the host name. Run it through build_and_run.sh, which confines it.")
    image_config = json.loads(Path(sys.argv[2]).read_text())["OCIv1"]["config"]
    enter(Path(sys.argv[1]))
    check_contents(image_config)
    check_training(image_config)
    check_serving(image_config)
