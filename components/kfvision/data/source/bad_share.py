"""Stops a run when too many of its files or labels cannot be used, and says what would help."""

import posixpath
from collections.abc import Collection, Iterable, Sequence

from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError, option, printable
from kfvision.recipe.schema import DataSection, LabelledData
from kfvision.storage.store import folders_above

_EXAMPLES, _MOST_PATTERNS = 5, 3


def check_missing_share(source: Source, found: Found, keys: DataSection) -> None:
    """Before any file is read: the labels that name no one file, or that make no sense."""
    bad = [{"path": path, "reason": reason} for path, reason in found.missing.items()]
    total, medium = len(bad) + len(found.files), source.medium
    if _is_bearable(len(bad), total, keys):
        return
    present = found.missing.keys() & {printable(entry.key) for entry in source.media}
    if 2 * len(present) > len(bad):
        fault, remedies = "cannot be read", ["Correct them."]
    else:
        fault, remedies = f"fit no {medium.noun}, or fit several", [f"Correct their paths, or add the {medium.plural}."]
        if isinstance(keys, LabelledData):
            remedies.append(f"Or name the one folder that holds the {medium.plural}: {option('data.root', 'FOLDER')}")
    raise _too_many(bad, total, f"labels in {printable(source.store.uri)} {fault}", keys, remedies)


def check_bad_share(
    bad: Sequence[dict[str, str]],
    total: int,
    paths: Iterable[str],
    keys: DataSection,
    uri: str,
    are_labelled: bool = True,
) -> None:
    """`bad` has the `path` and the `reason` of each file that cannot be used, and `paths` are those of all files."""
    if _is_bearable(len(bad), total, keys):
        return
    remedies = ["Repair them, or their labels." if are_labelled else "Repair them."]
    if exclude := exclusion({one["path"] for one in bad}, paths, keys):
        remedies.append(f"If they are not data: {exclude}")
    raise _too_many(bad, total, f"files in {printable(uri)} cannot be used", keys, remedies)


def exclusion(unwanted: Collection[str], paths: Iterable[str], keys: DataSection) -> str | None:
    """The override that leaves out these of the paths and no others, if a few folders or suffixes can do that."""
    kept = {printable(path) for path in paths}.difference(unwanted)
    kept_folders = {folder for path in kept for folder in folders_above(path)}
    kept_suffixes = {posixpath.splitext(path)[1] for path in kept}

    def pattern_for(path: str) -> str | None:
        if folders := [folder for folder in folders_above(path) if folder not in kept_folders]:
            return f"./{folders[-1]}"  # a bare name would match at any depth
        suffix = posixpath.splitext(path)[1]
        return f"*{suffix}" if suffix and suffix not in kept_suffixes else None

    patterns = set(map(pattern_for, unwanted))
    if not kept or None in patterns or not 0 < len(patterns) <= _MOST_PATTERNS:
        return None
    return option("data.exclude", [*keys.exclude, *sorted(filter(None, patterns))])


def _is_bearable(bad: int, total: int, keys: DataSection) -> bool:
    return not bad or (bad < total and bad / total <= keys.max_bad)


def _too_many(
    bad: Sequence[dict[str, str]], total: int, what: str, keys: DataSection, remedies: list[str]
) -> InputError:
    lines = [f"{len(bad):,} of the {total:,} {what} ({len(bad) / total:.1%}; data.max_bad is {keys.max_bad:g}):"]
    lines += [f"  {one['path']}: {one['reason']}" for one in bad[:_EXAMPLES]]
    if len(bad) > _EXAMPLES:
        lines.append(f"  and {len(bad) - _EXAMPLES:,} more")
    lines += remedies
    if len(bad) < total:
        enough = -(-100 * len(bad) // total) / 100  # rounded up
        lines.append(f"To go on with the other {total - len(bad):,}: {option('data.max_bad', f'{enough:g}')}")
    return InputError(printable("\n".join(lines)))
