"""The objects that a file of ``torch.save`` held, as ``Checkpoint.pickled`` gives them to readers.

They are plain data, with lists for tuples and names for dtypes. An object is a dict of its
attributes, and has the name of its class in ``_type``. A tensor subclass adds ``_shape`` and
``_dtype``, and any other object the ``_arguments`` that it was made with, as an enum's member is
with its value. A plain tensor inside has its stored ``_key``. Any tensor has ``_contiguous``.
"""

from typing import Any


def kind_of(item: Any) -> Any:
    return item.get("_type") if isinstance(item, dict) else None


def is_tensor(item: Any) -> bool:
    return isinstance(item, dict) and ("_key" in item or "_shape" in item)


def member_of(item: Any) -> Any:
    """The value of an enum's member. Anything else stays as it is."""
    match item:
        case {"_arguments": [int() | str() as value]}:
            return value
    return item
