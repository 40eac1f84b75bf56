"""What can be salvaged from an invalid site file, so that the cross-checks can still run."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError


class _Blank(float):
    """Stands for a value that has already been reported, and lets every further check pass.

    It is NaN in a comparison, holds nothing, might hold anything, and each part of it is blank.
    """

    def __getattr__(self, name: str) -> Self:
        return self

    def __call__(self) -> Self:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __contains__(self, item: object) -> bool:
        return True


BLANK: Any = _Blank("nan")
_SALVAGED = "<salvaged>"


def is_valid(section: Any) -> bool:
    """Whether this part of a draft passed validation, so that its methods can be relied on."""
    return section is not BLANK and _SALVAGED not in section.model_fields_set


def salvage(model: type[BaseModel], table: dict[str, Any]) -> Any:
    """An instance of `model` in which each wrong or missing value is BLANK."""
    with suppress(ValidationError):
        return model.model_validate(table)
    values = {}
    for name, field in model.model_fields.items():
        if name not in table:
            values[name] = (
                BLANK if field.is_required() else field.get_default(call_default_factory=True)
            )
            continue
        try:
            values[name] = _adapter(model, name).validate_python(table[name])
        except ValidationError:
            values[name] = _salvage_parts(field.annotation, table[name])
    return model.model_construct({_SALVAGED}, **values)


@cache
def _adapter(model: type[BaseModel], name: str) -> TypeAdapter[Any]:
    return TypeAdapter(model.model_fields[name].rebuild_annotation())


def _salvage_parts(kind: Any, value: Any) -> Any:
    origin = get_origin(kind)
    if origin is dict and isinstance(value, dict):
        return {name: _salvage_parts(get_args(kind)[1], part) for name, part in value.items()}
    if origin is tuple and isinstance(value, list) and _models(get_args(kind)[0]):
        return tuple(_salvage_parts(get_args(kind)[0], part) for part in value)
    drafts = [salvage(model, value) for model in _models(kind) if isinstance(value, dict)]

    def misfit(draft: BaseModel) -> tuple[bool, int]:
        values = vars(draft)
        unknown = value.keys() - values.keys()
        return values.get("protocol") is BLANK, len(unknown)

    return min(drafts, key=misfit, default=BLANK)


def _models(kind: Any) -> list[type[BaseModel]]:
    """The tables that a value of this type could be."""
    if get_origin(kind) is Annotated:
        return _models(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [model for part in get_args(kind) for model in _models(part)]
    return [kind] if isinstance(kind, type) and issubclass(kind, BaseModel) else []
