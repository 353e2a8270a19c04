"""What FastAPI can't tell about the routes: the bodies that they read themselves, and the guard."""

from typing import Any

from pydantic.json_schema import models_json_schema

from tunery_api.guard import PUBLIC
from tunery_api.problems import Problem
from tunery_core.wire import BatchRequest, Frozen, Input, JobRequest, Json

_SCHEMAS = "#/components/schemas/"
_FILE = {"type": "string", "format": "binary"}
_OPTIONS = {"type": "string", "description": "As JSON; they may also go in the query."}
_FORMS: dict[type[Input], Json] = {
    JobRequest: {
        "script": _FILE,
        "inputs": _FILE | {"description": "The caller's own arrays by name, from numpy.savez."},
    },
    BatchRequest: {"scripts": {"type": "array", "items": _FILE}},
}
# As a query spells them.
_IN_A_QUERY: dict[str, Json] = {
    "target": {"type": "string"},
    "shape": {"type": "array", "items": {"type": "string"}, "description": "Such as m=16."},
    "hints": {"type": "array", "items": {"type": "string"}, "description": "As JSON."},
}

_bodies: dict[type[Frozen], None] = {Problem: None}


def documented_body(model: type[Input]) -> Json:
    """Where the body may be a script or a form, the options may be in the query."""
    _bodies[model] = None
    content: Json = {"application/json": {"schema": {"$ref": _SCHEMAS + model.__name__}}}
    if "script" in model.model_fields:
        content["application/octet-stream"] = {"schema": _FILE | {"description": "The script."}}
    if files := _FORMS.get(model):
        form = {"type": "object", "properties": files | {"options": _OPTIONS}, "required": list(files)}
        content["multipart/form-data"] = {"schema": form}
    query = {"parameters": documented_query(model)} if len(content) > 1 else {}
    return {"requestBody": {"required": True, "content": content}, **query}


def documented_query(model: type[Input]) -> list[Json]:
    """With no defaults: a client that sent those would contradict its own body."""
    fields = model.model_json_schema()["properties"]
    return [
        {"name": name, "in": "query", "schema": _IN_A_QUERY.get(name) or _plain(schema)}
        for name, schema in fields.items()
        if name not in ("script", "scripts")
    ]


def _plain(schema: Json) -> Json:
    kind = schema.get("anyOf", [schema])[0]
    return {word: value for word, value in kind.items() if word not in ("default", "title")}


def complete(document: Json) -> None:
    _, found = models_json_schema(
        [(body, "validation") for body in _bodies], ref_template=_SCHEMAS + "{model}"
    )
    components = document["components"]
    components["schemas"] = dict(sorted((found["$defs"] | components["schemas"]).items()))
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in PUBLIC else [{"token": []}]


def queries_of(document: Json) -> dict[str, dict[str, bool]]:
    """By operation: the parameters of its query, and whether each may be repeated."""

    def is_list(schema: Any) -> bool:
        return any(kind.get("type") == "array" for kind in schema.get("anyOf", [schema]))

    return {
        operation["operationId"]: {
            one["name"]: is_list(one["schema"])
            for one in operation.get("parameters", ())
            if one["in"] == "query"
        }
        for operations in document["paths"].values()
        for operation in operations.values()
    }
