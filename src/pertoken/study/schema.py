"""The study file's JSON Schema, for completion in editors. The reader checks more than it does."""

import json
from typing import Any

from msgspec import inspect

from pertoken.spec.deployment import Deployment
from pertoken.spec.host import Host
from pertoken.spec.load import Load
from pertoken.spec.quality import Quality
from pertoken.spec.report_settings import LIMITS, SPEED_LIMIT, ReportSettings
from pertoken.spec.traffic import HOURS
from pertoken.spec.workload import Workload

FILE_NAME = "study.schema.json"
Schema = dict[str, Any]
_AUTO: Schema = {"const": "auto"}
_TEXT: Schema = {"type": "string"}
_SCALAR: Schema = {"type": ["string", "number", "boolean"]}
_SECONDS: Schema = {"type": ["string", "integer"], "examples": ["50ms", "2s", "10m"]}
_FLAGS: Schema = {"type": ["object", "null"], "examples": [{"max-num-seqs": [128, 256]}]}
_SHARE: Schema = {"type": ["number", "string"], "examples": ["1%"]}
_RATE: Schema = {"type": ["number", "string"], "examples": [40]}
_HOURLY: Schema = {"type": "array", "items": _RATE, "minItems": HOURS, "maxItems": HOURS}
_TRAFFIC = dict.fromkeys(("peak", "mean", "night"), _RATE) | {
    "hourly": _HOURLY,
    "path": _TEXT,
    "columns": {"type": "object"},
    "model": _SCALAR,
}
_SPEED: Schema = {"type": ["number", "string"], "exclusiveMinimum": 0, "examples": [25]}


def schema_text() -> str:
    load = _struct(inspect.type_info(Load), auto=("concurrency", "rate"))
    load["properties"]["rate"]["anyOf"].append({"const": "inf"})
    shared = {"workload": _axis(_of(inspect.type_info(Workload))), "load": _axis(_any(load, _AUTO))}
    measured = {name: {"$ref": f"#/definitions/{name}"} for name in shared}
    deployment = _struct(inspect.type_info(Deployment), auto=("tensor_parallel",))
    deployment["properties"] |= measured | {"hosts": _axis(_TEXT), "flags": _axis(_FLAGS)}
    deployment["properties"] |= {"name": _SCALAR, "family": _SCALAR}
    host = _any(_struct(inspect.type_info(Host), axes=False), {"type": "null"})
    quality = _struct(inspect.type_info(Quality), axes=False)
    quality["properties"]["tolerance"] = _SHARE
    keys = {
        "name": _SCALAR,
        "hosts": {"type": "object", "additionalProperties": host},
        "deployments": _axis(_any(deployment, _TEXT)),
        **measured,
        **{name: {} for name in ReportSettings.__struct_fields__},
        "slo": _object(dict.fromkeys(LIMITS, _SECONDS) | {SPEED_LIMIT: _SPEED}),
        "quality": _any(_AUTO, quality),
        "traffic": _any(_RATE, _HOURLY, _object(_TRAFFIC)),
        "headroom": _SHARE,
        "bill": {"enum": ["host", "used"]},
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A pertoken study"}
    return json.dumps(head | _object(keys, ["deployments"]) | {"definitions": shared}, indent=1)


def _of(kind: inspect.Type) -> Schema:
    match kind:
        case inspect.Metadata(extra={"kind": "seconds"}):
            return _SECONDS
        case inspect.Metadata():
            return _of(kind.type)
        case inspect.UnionType():
            return _any(*map(_of, kind.types))
        case inspect.StructType():
            return _struct(kind)
        case inspect.LiteralType():
            return {"enum": list(kind.values)}
        case inspect.VarTupleType():
            return _any(_TEXT, {"type": "array", "items": _SCALAR})
        case inspect.IntType() | inspect.FloatType():
            bounds = {"minimum": kind.ge, "exclusiveMinimum": kind.gt, "maximum": kind.le}
            number = {"type": "integer" if isinstance(kind, inspect.IntType) else "number"}
            return number | {name: bound for name, bound in bounds.items() if bound is not None}
    names = {inspect.BoolType: "boolean", inspect.DictType: "object", inspect.NoneType: "null"}
    return {"type": names.get(type(kind), "string")}


def _struct(kind: inspect.Type, *, auto: tuple[str, ...] = (), axes: bool = True) -> Schema:
    assert isinstance(kind, inspect.StructType)
    keys = {kind.tag_field: {"const": kind.tag}} if kind.tag_field else {}
    for field in kind.fields:
        one: Schema = _of(field.type)
        one = _axis(one) if axes and not isinstance(field.type, inspect.VarTupleType) else one
        one = _any(one, _AUTO) if field.name in auto else one
        if isinstance(field.default, str | int):
            one = one | {"default": field.default}
        keys[field.name] = one
    return _object(keys, [field.name for field in kind.fields if field.required])


def _object(keys: Schema, required: list[str] | None = None) -> Schema:
    closed = {"type": "object", "properties": keys, "additionalProperties": False}
    return closed | {"required": required} if required else closed


def _axis(one: Schema) -> Schema:
    return _any(one, {"type": "array", "items": one, "minItems": 1})


def _any(*options: Schema) -> Schema:
    return {"anyOf": [inner for option in options for inner in option.get("anyOf", [option])]}
