"""The few fields of XLA's xplane.proto and hlo.proto that are needed, so that reading a trace needs no JAX."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

# Each field is NAME=NUMBER:TYPE, with a star if it repeats. A map is a list of entries.
_MESSAGES = {
    "Space": "planes=1:Plane* hostnames=4:bytes*",
    "Plane": "name=2:string lines=3:Line* event_kinds=4:EventEntry* stat_kinds=5:StatEntry*",
    "Line": "name=2:string timestamp_ns=3:int64 events=4:Event*",
    # Most stats are never looked at, so they stay packed.
    "Event": "kind=1:int64 offset_ps=2:int64 duration_ps=3:int64 stats=4:bytes*",
    "Stat": "kind=1:int64 text=5:bytes blob=6:bytes reference=7:uint64",
    "EventEntry": "key=1:int64 value=2:EventKind",
    "EventKind": "name=2:bytes stats=5:Stat*",
    "StatEntry": "key=1:int64 value=2:StatKind",
    "StatKind": "name=2:bytes",
    "Hlo": "module=1:Module",
    "Module": "name=1:string computations=3:Computation*",
    "Computation": "instructions=2:Instruction* id=5:int64",
    "Instruction": "name=1:string opcode=2:string metadata=7:Metadata target=28:string calls=38:int64*",
    "Metadata": "op_name=2:string",
}


@cache
def _classes() -> Any:
    file, field = descriptor_pb2.FileDescriptorProto(name="trace.proto"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field_name, number, kind in (each.replace("=", ":").split(":") for each in fields.split()):
            label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            kind = kind.rstrip("*")
            typed = {"type_name": f".{kind}"} if kind in _MESSAGES else {"type": getattr(field, f"TYPE_{kind.upper()}")}
            described.field.add(name=field_name, number=int(number), label=label, **typed)
    return message_factory.GetMessages([file])


def message(name: str) -> Any:
    """The protobuf class of one of these messages."""
    return _classes()[name]
