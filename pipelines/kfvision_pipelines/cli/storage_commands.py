"""`sync` and `gc`."""

import shlex
from dataclasses import asdict
from typing import Any


def sync(
    source: str, target: str, delete: bool, dry_run: bool, include: list[str], exclude: list[str]
) -> tuple[dict[str, Any], str]:
    from kfvision.storage.sync import sync

    result = sync(source, target, delete=delete, dry_run=dry_run, include=include, exclude=exclude)
    copy, remove = ("Would copy", "would delete") if dry_run else ("Copied", "deleted")
    lines = (
        [*(f"copy    {key}" for key in result.copied), *(f"delete  {key}" for key in result.deleted)] if dry_run else []
    )
    lines.append(
        f"{copy} {len(result.copied):,} files ({_size(result.bytes)}), {remove} {len(result.deleted):,}; "
        f"{result.unchanged:,} unchanged."
    )
    if result.unverified:
        lines.append(f"The server has no checksum for {result.unverified:,} of them, so only their length was checked.")
    return {"sync": asdict(result) | {"dry_run": dry_run}}, "\n".join(lines)


def gc(workspace: str, keep_days: float, dry_run: bool, trainings: list[str]) -> tuple[dict[str, Any], str]:
    from kfvision.gc.collect import collect

    result = collect(workspace, keep_days, dry_run, trainings)
    lines = [f"delete  {path}" for path in result.paths] if dry_run else []
    lines += [f"{kind:<13}{_size(size):>10}" for kind, size in result.freed.items()]
    lines += [f"{'Would free' if dry_run else 'Freed'} {_size(sum(result.freed.values()))}.", *result.doubts]
    if result.unregistered:
        lines.append("\nThese finished trainings are not registered, so each holds the only copy of its model:")
    for one in result.unregistered:
        command = shlex.join(["kfvision", "gc", "--workspace", workspace, "--training", one.id])
        lines.append(f"  {one.name}, {_size(one.bytes)}. To free it: {command}")
    return {"gc": asdict(result) | {"bytes": sum(result.freed.values()), "dry_run": dry_run}}, "\n".join(lines)


def _size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} bytes"
