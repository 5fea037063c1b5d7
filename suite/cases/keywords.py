"""Keyword arguments in a sample."""

from typing import Any

from torch.utils import _pytree as pytree


class Keywords(dict[str, Any]):
    """As the last item of a sample, it holds the call's keyword arguments: `(x, Keywords(mask=mask))`."""

    are_keywords = True  # how the steps know it, since a repro script has them without this class


pytree.register_pytree_node(
    Keywords,
    lambda keywords: (list(keywords.values()), list(keywords)),
    lambda values, names: Keywords(zip(names, values, strict=True)),
    serialized_type_name="etsuite.Keywords",
)
