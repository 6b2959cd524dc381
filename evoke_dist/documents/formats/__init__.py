"""One module for each family of formats. A source's name selects one, by its suffix."""

from evoke_dist.documents.formats import prose
from evoke_dist.documents.outline import Outline


def visible_text(text: str, name: str | None) -> str:
    """The text that the model is to read."""
    return text


def find_outline(text: str, name: str | None) -> Outline:
    """The structure of the text that `visible_text` returned. A text that does not parse just has fewer sections."""
    return Outline(tuple(prose.sections(text)))
