"""Pictures with any number of labels."""

from PIL import ImageDraw

from helpers import COLOURS, texture


def write_tagged(folder, count, colours=COLOURS):
    """Each label is a bar of its colour, in a place of its own. Every set of labels comes in turn."""
    (folder / "images").mkdir(parents=True)
    rows = ["file,labels"]
    for number in range(count):
        image, names = texture(number, 64 + number % 5 * 4, 48), []
        for place, (name, colour) in enumerate(colours.items()):
            if number >> place & 1:
                ImageDraw.Draw(image).rectangle((2 + 21 * place, 4, 20 + 21 * place, 44), fill=colour)
                names.append(name)
        image.save(folder / f"images/{number}.png", compress_level=0)
        rows.append(f"images/{number}.png,{';'.join(names)}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder
