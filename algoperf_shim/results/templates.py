"""Loads the HTML templates in this folder. Whole pages extend `page.html`."""

from pathlib import Path

import jinja2


def template_environment() -> jinja2.Environment:
    """Returns a Jinja environment that escapes every value and refuses undefined ones."""
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
