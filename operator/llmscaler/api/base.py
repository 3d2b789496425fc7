"""The base of every model that is stored in the cluster or sent between the parts."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

Json = dict[str, Any]
# Three times what a pod has, and well short of what pydantic can write and read back.
MAX_DEPTH = 48


def _shallow(fragment: Json) -> Json:
    level: list[Any] = [fragment]
    for _ in range(MAX_DEPTH):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return fragment
    raise PydanticCustomError("too_deep", f"is nested {MAX_DEPTH} levels deep or more")


# A user's part of a Kubernetes object, which the CRD lets through unchecked.
Fragment = Annotated[Json, AfterValidator(_shallow)]


class Model(BaseModel):
    # Unknown fields are ignored, so that parts of different releases understand each other.
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def to_dict(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)


def rules(*checks: tuple[str, str]) -> Json:
    """Schema extras that make the API server enforce each (CEL rule, message)."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": text} for rule, text in checks]}


def explain(error: ValidationError) -> str:
    """Names each field and its fault, but not its value, which may be a secret."""
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])) or 'the document'}: {each['msg']}"
        for each in error.errors()
    )
