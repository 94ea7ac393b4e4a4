"""Checks a manifest against its schema, and prints each fault. It runs in build/schemas.

KServe publishes its schema as generated classes, which name the type of each key.
"""

import re
import sys

import kserve.models
import kubernetes.client
import kubernetes_validate
import yaml

PLAIN = {"str": str, "int": int, "bool": bool, "float": int | float, "object": object}


def faults(value, kind, path):
    if listed := re.fullmatch(r"(?i)list\[(.+)]", kind):
        if not isinstance(value, list):
            return [f"{path} is no list"]
        return [fault for each in value for fault in faults(each, listed[1], path)]
    if not isinstance(value, PLAIN.get(kind, dict)):
        return [f"{path} is no {kind}"]
    if kind in PLAIN:
        return []
    if mapped := re.fullmatch(r"(?i)dict[(\[]str, (.+).", kind):
        types = dict.fromkeys(value, mapped[1])
    else:
        model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind)
        types = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
    found = [f"{path}.{key} is unknown" for key in value if key not in types]
    for key in value.keys() & types.keys():
        found += faults(value[key], types[key], f"{path}.{key}")
    return found


manifest = yaml.safe_load(sys.stdin)
if manifest["apiVersion"] == "serving.kserve.io/v1beta1":
    sys.exit("\n".join(faults(manifest, f"V1beta1{manifest['kind']}", "")) or 0)
kubernetes_validate.validate(manifest, "1.33", strict=True)
