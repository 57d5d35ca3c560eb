"""Writes the pause image, the pods' image, and the runtime spec that mounts this machine's programs into the latter."""

import hashlib
import io
import json
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
# Fixed places, because a pod's own /tmp would hide a checkout that lies there.
POD_CHECKOUT, POD_VENV = Path("/opt/kfvision"), Path("/opt/venv")
PROGRAMS = Path("/var/lib/programs")
VENV = Path(sys.prefix)
PYTHON = Path(sys.executable).resolve()
SYSTEM = [path for path in map(Path, ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives"]) if path.exists()]


def archive(entries):
    """Bytes make a file, a Path makes a link, and None makes a folder that everyone can write to."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, content in entries.items():
            info = tarfile.TarInfo(str(name).lstrip("/"))
            info.mode = 0o755
            if content is None:
                info.type, info.mode = tarfile.DIRTYPE, 0o1777
            elif isinstance(content, Path):
                info.type, info.linkname = tarfile.SYMTYPE, str(content)
            else:
                info.size = len(content)
            tar.addfile(info, io.BytesIO(content) if info.isfile() else None)
    return file.getvalue()


def write_image(name, tag, entries, **config):
    layer = archive(entries)
    description = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [f"localhost/{name}:{tag}"], "Layers": ["layer.tar"]}]
    documents = {"config.json": json.dumps(description).encode(), "manifest.json": json.dumps(manifest).encode()}
    Path(f"{name}.tar").write_bytes(archive({"layer.tar": layer, **documents}))


def venv_entries():
    """The virtual environment without its packages, and with scripts that start its Python in the new place."""
    entries = {POD_VENV / "pyvenv.cfg": f"home = {PYTHON.parent}\ninclude-system-site-packages = false\n".encode()}
    for file in (VENV / "bin").iterdir():
        if file.resolve() == PYTHON:
            entries[POD_VENV / "bin" / file.name] = PYTHON
        elif file.is_file() and file.stat().st_size < 100_000 and (script := file.read_bytes()).startswith(b"#!"):
            entries[POD_VENV / "bin" / file.name] = script.replace(bytes(VENV), bytes(POD_VENV))
    return entries


def mounts():
    """By their place in the pod."""
    packages = Path(sysconfig.get_path("purelib"))
    pod_packages = POD_VENV / packages.relative_to(VENV)
    installation = Path(sys.base_prefix).resolve()
    sources = {path: path for path in [*SYSTEM, installation, PROGRAMS] if path.exists() and not path.is_symlink()}
    sources |= {POD_CHECKOUT: CHECKOUT, pod_packages: packages}
    # Moves the editable install too. PYTHONPATH would do that only until a pod set its own.
    for file in packages.glob("*.pth"):
        if str(CHECKOUT) in (text := file.read_text()):
            moved = sources[pod_packages / file.name] = Path(file.name).resolve()
            moved.write_text(text.replace(str(CHECKOUT), str(POD_CHECKOUT)))
    return sources


def write_runtime_spec():
    spec = json.loads(subprocess.check_output(["ctr", "oci", "spec"]))
    del spec["process"]["rlimits"]  # 1,024 open files, which pods are not usually held to
    spec["mounts"] += [
        {"destination": str(place), "type": "bind", "source": str(source), "options": ["rbind", "ro"]}
        for place, source in mounts().items()
    ]
    Path("runtime-spec.json").write_text(json.dumps(spec))


if __name__ == "__main__":
    write_image("pause", "1", {"/pause": Path(shutil.which("catatonit")).read_bytes()}, Entrypoint=["/pause", "-P"])
    write_image(
        "kfvision",
        "test",
        {
            "/tmp": None,
            "/etc/nsswitch.conf": b"hosts: files dns\n",
            **{path: path.readlink() for path in SYSTEM if path.is_symlink()},
            **venv_entries(),
        },
        User="1000",
        Env=[f"PATH={POD_VENV}/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/tmp", "USER=kfvision", "LANG=C.UTF-8"],
    )
    write_runtime_spec()
