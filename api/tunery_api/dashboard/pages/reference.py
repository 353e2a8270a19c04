"""The REST API's reference, from its OpenAPI document. It shows no data, so anyone may read it."""

import json
from dataclasses import dataclass

from starlette.responses import Response

from tunery_api.dashboard.visit import Visit
from tunery_core.wire import Json


@dataclass(frozen=True)
class Kind:
    """A type in words, and the objects that it names."""

    text: str
    objects: tuple[str, ...] = ()


def show(visit: Visit) -> Response:
    return visit.render("reference.html", document=visit.request.app.openapi(), kind_of=kind_of)


def kind_of(schema: Json) -> Kind:
    if "$ref" in schema:
        return Kind(name := schema["$ref"].rpartition("/")[2], (name,))
    if choices := [kind_of(one) for one in schema.get("anyOf") or schema.get("oneOf") or ()]:
        return Kind(" or ".join(one.text for one in choices), sum((one.objects for one in choices), ()))
    if values := schema.get("enum", [schema["const"]] if "const" in schema else ()):
        return Kind(" or ".join(map(json.dumps, values)))
    for field, word in (("items", "list"), ("additionalProperties", "map")):
        if schema.get(field) and isinstance(schema[field], dict):
            inner = kind_of(schema[field])
            return Kind(f"{word} of {inner.text}", inner.objects)
    word = str(schema.get("format") or schema.get("type", "any"))
    return Kind("file" if word == "binary" else word)
