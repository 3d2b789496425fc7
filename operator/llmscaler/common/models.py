"""Changes to frozen models that the type checker can see into, as it cannot into `model_copy`."""

from typing import TypeVar

from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)


def merged(model: M, changes: M) -> M:
    """`model`, with the fields that were given to `changes`."""
    update = {name: getattr(changes, name) for name in changes.model_fields_set}
    return model.model_copy(update=update)
