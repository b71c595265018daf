"""How the answers of a deployment are checked against those of its family's baseline."""

from pertoken.spec import axes
from pertoken.spec.document import YamlNode
from pertoken.spec.values import Spec


class Quality(Spec, frozen=True, kw_only=True):
    """With its defaults, it is the built-in check."""


def read_quality(node: YamlNode | None) -> Quality | None:
    if node is None:
        return None
    return Quality() if node.text.lower() == "auto" else axes.build_one(node, Quality, "quality")
