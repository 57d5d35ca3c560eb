"""The templates of all pages. Whatever a template is given is escaped, so a user's text stays text."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

_LISTED_FILES, _OPEN_ROWS = 200, 20


def template(name: str) -> Template:
    return _environment().get_template(name)


@cache  # it keeps the compiled templates
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("kfvision.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(listed_files=_LISTED_FILES, open_rows=_OPEN_ROWS)
    return environment
