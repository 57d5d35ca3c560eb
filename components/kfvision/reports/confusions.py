"""A confusion matrix that stays small."""

from collections import Counter

_SHOWN_CLASSES = 20
_OTHERS = "(all others)"


def confusion_matrix(pairs: list[tuple[str, str]]) -> tuple[list[str], list[list[int]]]:
    """Rows are true classes. Of many classes, those with the most errors are shown and the rest are joined."""
    errors = Counter(name for pair in pairs if pair[0] != pair[1] for name in pair)
    names = sorted({name for pair in pairs for name in pair})
    shown = sorted(sorted(names, key=lambda name: -errors[name])[:_SHOWN_CLASSES])
    places = {name: place for place, name in enumerate(shown)}
    counts = Counter((places.get(true, len(shown)), places.get(guess, len(shown))) for true, guess in pairs)
    labels = shown + [_OTHERS] * (len(names) > len(shown))
    return labels, [[counts[row, column] for column in range(len(labels))] for row in range(len(labels))]
