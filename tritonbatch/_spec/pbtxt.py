"""Reads config.pbtxt with protobuf and Triton's own schema."""

import codecs
import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from .._errors import ToolError

_TYPOGRAPHY = str.maketrans(
    {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\xa0": " "}
)
# For what protobuf reports in its own terms: a sign in the line or the message, and the fix.
_SYNTAX_FIXES = (
    (r"data_type\s*:\s*(TYPE_)?BYTES", "data_type: TYPE_STRING"),
    (
        r'(Input|Output)" has no field named "shape"|dims\W+None',
        "dims: [-1, 80], with -1 if variable",
    ),
    (r"dynamic_batching\s*:\s*\w", "dynamic_batching { }"),
    (
        r'Batching" has no field named "max_queue_delay',
        "max_queue_delay_microseconds: 5000 (for 5 ms)",
    ),
    (
        r"dynamic_batching\s*:?\s*[{\[]\s*\[?\s*\d",
        "dynamic_batching { preferred_batch_size: [2, 4, 8] }",
    ),
    (r"dims\s*:?\s*[({]|dims\s*\[|dims\s*:\s*-?\d+\s*,\s*-?\d", "dims: [-1, 80]"),
    (
        r"Enum type \S*DataType",
        "data_type: TYPE_FP32 (also TYPE_INT64, TYPE_BOOL, TYPE_STRING, ...)",
    ),
    (r"(?m)^\s*(//|/\*)", "# comments start with a hash"),
    (r"\w\s*=", "key: value"),
    (
        r"Expected string|string_value\s*:\s*[^\s\"']",
        'text goes in quotes, as in string_value: "8"',
    ),
)


class Finding(NamedTuple):
    line: int  # 0 where no single line is at fault
    problem: str
    is_error: bool = True  # otherwise Triton loads the model, and it is slow or surprising


@dataclass
class ConfigFile:
    path: Path
    text: str
    config: dict[str, Any]  # as Triton hands it to a model
    findings: list[Finding]  # what Triton itself would refuse in the way the file is saved

    def line_of(self, *words: str) -> int:
        """Where the last word first stands after the others, as a key or a quoted name."""
        bare, at = without_comments(self.text), None
        for word in words:
            found = re.compile(rf"(?<![\w.-]){re.escape(word)}(?![\w.-])").search(bare, at or 0)
            at = found.end() if found else at
        return 0 if at is None else bare.count("\n", 0, at) + 1


class SyntaxProblem(ToolError):
    def __init__(self, path: Path, finding: Finding) -> None:
        super().__init__(f"{path}:{finding.line}: {finding.problem}")
        self.finding = finding


def without_comments(text: str) -> str:
    """The config with spaces in place of its comments, so that all else keeps its position."""
    strings_and_comments = r""""[^"\n]*"|'[^'\n]*'|#.*"""
    return re.sub(strings_and_comments, lambda m: m[0] if m[0][0] != "#" else " " * len(m[0]), text)


def decode_text(raw: bytes) -> tuple[str, str]:
    """A text file as any common editor saves it, and the name of its encoding."""
    if raw.startswith(codecs.BOM_UTF8):
        return raw.decode("utf-8-sig", "replace"), "UTF-8 with a byte-order mark"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace"), "UTF-16"
    if b"\0" in raw[:2] and len(raw) % 2 == 0:
        return raw.decode("utf-16-le" if raw[0] else "utf-16-be", "replace"), "UTF-16"
    try:
        return raw.decode(), "UTF-8"
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace"), "Windows-1252"


def read_config(directory: Path, may_be_absent: bool = False) -> ConfigFile:
    """With `may_be_absent`, a model with no config has an empty one, for auto-complete to fill."""
    path = directory / "config.pbtxt"
    near = [each.name for each in directory.glob("[cC]onfig*")]
    may_be_absent = may_be_absent and not near and any(directory.glob("[0-9]*/model.py"))
    if not (path.is_file() or may_be_absent):
        hint = f" Rename {near[0]}." if near else " A model's folder holds it and 1/model.py."
        if inside := sorted(str(each.parent) for each in directory.glob("*/config.pbtxt")):
            hint = f" Name one of its models: {', '.join(inside)}"
        raise ToolError(f"there is no {path}.{hint}")
    text, encoding = decode_text(b"" if may_be_absent else path.read_bytes())
    findings = []
    if encoding not in ("UTF-8", "Windows-1252"):
        problem = f"Triton refuses a file saved as {encoding}. Save it as plain UTF-8"
        findings.append(Finding(1, problem))
    text = text.replace("\r\n", "\n")
    if "\r" in text.rstrip():
        if "#" in text:
            findings.append(
                Finding(1, "to Triton, a comment does not end at a lone CR. Save with LF")
            )
        text = text.replace("\r", "\n")
    for number, line in enumerate(text.split("\n"), 1):
        code = re.sub(r"\"[^\"]*\"|'[^']*'|#.*", "", line)
        if not code.isascii() or "\x1a" in code:
            problem = (
                "Triton refuses typographic quotes, no-break spaces and the like. Retype the line"
            )
            findings.append(Finding(number, problem))
            text = text.replace(line, line.translate(_TYPOGRAPHY).replace("\x1a", ""))
    message = model_config_pb2.ModelConfig()
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        raise SyntaxProblem(path, _explain(error, text)) from None
    config = to_dict(message)
    config.setdefault("name", directory.resolve().name)
    return ConfigFile(path, text, config, findings)


def to_dict(message: Any) -> dict[str, Any]:
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return {name: _with_numbers(value, name) for name, value in fields.items()}


def stored_versions(directory: Path) -> list[int]:
    return sorted(int(each.name) for each in directory.iterdir() if each.name.isdecimal())


def served_versions(directory: Path, config: Mapping[str, Any]) -> list[int]:
    """The versions that the config's policy has Triton load, oldest first."""
    policy = config.get("version_policy", {})
    if "specific" in policy:
        return sorted(map(int, policy["specific"].get("versions", ())))
    found = stored_versions(directory)
    count = policy["latest"].get("num_versions", 0) if "latest" in policy else 1
    return found if "all" in policy else found[max(len(found) - count, 0) :]


def _explain(error: text_format.ParseError, text: str) -> Finding:
    lines = text.rstrip().split("\n")
    number = min(error.GetLine() or len(lines), len(lines))
    problem = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error)).rstrip(".")
    problem = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in problem)
    nearby = "\n".join(lines[max(number - 2, 0) : number])
    for where in (f"{lines[number - 1].partition('#')[0]}\n{problem}", nearby):
        for sign, fix in _SYNTAX_FIXES:
            if re.search(sign, where):
                return Finding(number, f"{problem}. Write: {fix}")
    if unknown := re.search(
        r'Message type "inference\.([\w.]+)" has no field named "(\w+)"', problem
    ):
        return Finding(number, f"{problem}. {_where_it_belongs(unknown[1], unknown[2])}")
    return Finding(number, f"{problem}. Check the brackets, commas and quotes up to this line")


def _where_it_belongs(inside: str, key: str) -> str:
    top = model_config_pb2.ModelConfig.DESCRIPTOR
    for field in top.fields:
        if field.message_type and key in field.message_type.fields_by_name:
            return f"Move it into {field.name} {{ }}"
    if key in top.fields_by_name:
        return "Move it to the top level, or close the bracket before it"
    known = list(top.file.pool.FindMessageTypeByName(f"inference.{inside}").fields_by_name)
    close = difflib.get_close_matches(key, known, 1)
    return f"Write: {close[0]}" if close else f"Expected one of {', '.join(known)}"


def _with_numbers(value: Any, key: str = "") -> Any:
    """protobuf's JSON spells 64-bit integers as strings, where Triton gives a model numbers."""
    if isinstance(value, dict):
        return {name: _with_numbers(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_numbers(each, key) for each in value]
    numeric = key in ("dims", "shape", "priority_levels", "default_priority_level")
    return int(value) if numeric or key.endswith("_microseconds") else value
