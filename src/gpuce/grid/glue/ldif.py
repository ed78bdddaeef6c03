"""A description as LDIF, for GLUE 2.0's LDAP schema or for the draft of 2.1 that CREAM shipped."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Iterator
from typing import Any

from gpuce.grid.glue.description import Description, Entity

SCHEMAS = "2.0", "2.1"
_GROUP = "GLUE2GroupID=resource,o=glue"
_ROOTS = (
    "dn: o=glue\nobjectClass: organization\no: glue\n\n"
    f"dn: {_GROUP}\nobjectClass: GLUE2Group\nGLUE2GroupID: resource\n\n"
)
# LDAP names an attribute after the class that declares it. Here is each class's base, and what that declares.
_OF_ENTITY = "CreationTime", "Validity", "Name", "OtherInfo"
_POLICY = "Policy", "Scheme Rule UserDomainID"
_BASES = {
    "ComputingService": ("Service", "Type Capability QualityLevel AdminDomainID"),
    "ComputingEndpoint": (
        "Endpoint",
        "URL Capability InterfaceName ImplementationName ImplementationVersion QualityLevel "
        "HealthState HealthStateInfo ServingState",
    ),
    "AccessPolicy": _POLICY,
    "ComputingManager": ("Manager", "ProductName ProductVersion"),
    "ComputingShare": ("Share", ""),
    "MappingPolicy": _POLICY,
    "ExecutionEnvironment": ("Resource", ""),
    "AcceleratorEnvironment": ("AcceleratorEnvironment", ""),
}
# A policy lies beneath what it guards, and all else directly beneath the service.
_GUARDED = {"AccessPolicy": "ComputingEndpoint", "MappingPolicy": "ComputingShare"}
# The draft has no entities for counts, but values such as `GPU:4` on the manager and the share.
_COUNTERS = {
    "TotalNumbers": "TotalPhysicalAccelerators",
    "TotalSlots": "TotalAcceleratorSlots",
    "UsedSlots": "UsedAcceleratorSlots",
    "FreeSlots": "FreeAcceleratorSlots",
    "MaxSlotsPerJob": "MaxAcceleratorSlotsPerJob",
}


def render(description: Description, schema: str) -> str:
    entities = {entity["ID"]: (name, dict(entity)) for name in _BASES for entity in description[name]}
    for owner in "ComputingManager", "ComputingShare":
        for counts in description[f"{owner}Accelerator"]:
            _, entity = entities[counts[f"{owner}ID"]]
            for key, name in _COUNTERS.items():
                if key in counts and schema == "2.0":
                    _append(entity, "OtherInfo", f"{name}={counts['Type']}:{counts[key]}")
                elif key in counts:
                    _append(entity, name, f"{counts['Type']}:{counts[key]}")
    for accelerators in description["AcceleratorEnvironment"]:
        _, entity = entities[accelerators["ID"]]
        _, environment = entities[entity["ExecutionEnvironmentID"]]
        entity["PhysicalAccelerators"] = entity.pop("Numbers")
        entity.update(fact.split("=") for fact in entity.pop("OtherInfo"))
        if schema == "2.0":
            _append(environment, "OtherInfo", _summary(entities.pop(entity["ID"])[1]))
        else:
            _append(environment, "AcceleratorEnvironmentID", entity["ID"])
    (service,) = description["ComputingService"]
    return _ROOTS + "".join(_entry(name, entity, service["ID"]) for name, entity in entities.values())


def _append(entity: Entity, key: str, value: str) -> None:
    entity[key] = [*entity.get(key, ()), value]


def _summary(accelerators: Entity) -> str:
    """The model goes last, since it is free text."""
    keys = "Type", "PhysicalAccelerators", "LogicalAccelerators", "Vendor", "Memory", "Model"
    return "Accelerator=" + ",".join(f"{key}:{accelerators[key]}" for key in keys if accelerators[key])


def _entry(name: str, entity: Entity, service: str) -> str:
    """Ids need no escapes in a DN."""
    base = _BASES[name][0]
    path = [f"GLUE2{base}ID={entity['ID']}"]
    if guarded := _GUARDED.get(name):
        path.append(f"GLUE2{_BASES[guarded][0]}ID={entity[f'{guarded}ID']}")
    if name != "ComputingService":
        path.append(f"GLUE2ServiceID={service}")
    lines = [f"dn: {','.join(path)},{_GROUP}"]
    lines += [f"objectClass: GLUE2{one}" for one in dict.fromkeys([base, name])]
    for key, value in entity.items():
        texts = dict.fromkeys(map(_text, value if isinstance(value, list) else [value]))
        lines += [_line(attribute, text) for attribute in _attributes(name, key) for text in texts if text]
    return "\n".join(lines) + "\n\n"


def _attributes(name: str, key: str) -> Iterator[str]:
    base, inherited = _BASES[name]
    linked = key.removesuffix("ID")
    own = f"{linked}ForeignKey" if linked and linked != key else key
    if key in _OF_ENTITY:
        yield f"GLUE2Entity{key}"
    elif key == "ID" or key in inherited.split():
        yield f"GLUE2{base}{own}"
    elif linked == _GUARDED.get(name):
        yield f"GLUE2{name}{_BASES[linked][0]}ForeignKey"
    else:
        yield f"GLUE2{name}{own}"
        # A link between two classes is given again between their bases.
        if linked != key and "AcceleratorEnvironment" not in (name, linked):
            yield f"GLUE2{base}{_BASES[linked][0]}ForeignKey"


def _text(value: Any) -> str:
    """On one line, since a BDII's readers are seldom whole LDIF parsers."""
    text = "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _line(attribute: str, text: str) -> str:
    if re.fullmatch(r"(?![:<])[ -~]+", text):
        return f"{attribute}: {text}"
    return f"{attribute}:: {b64encode(text.encode()).decode()}"
