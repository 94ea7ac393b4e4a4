"""Finds the mistakes in a config that parses: those Triton refuses, and those it passes over."""

import difflib
from collections.abc import Iterator

from ... import _strategy
from ..._errors import ConfigError
from ..._spec.config import ModelConfig
from ..._spec.options import OPTION_NAMES, Options, with_parameters
from ..._spec.pbtxt import ConfigFile, Finding, served_versions, stored_versions
from .strategy import DEFAULT_BACKENDS

_KEYS = (*OPTION_NAMES, _strategy.BUDGET_KEY)


def lint(file: ConfigFile) -> list[Finding]:
    findings = [*file.findings, *_model(file), *_placement(file), *_tensors(file)]
    if not any(finding.is_error for finding in findings if finding not in file.findings):
        config = ModelConfig.read(file.config)
        findings += [*_batching(file, config), *_priority(file, config), *_parameters(file, config)]
        findings += _batch_strategy(file, config)
    return sorted(findings, key=lambda finding: finding.line)


def _model(file: ConfigFile) -> Iterator[Finding]:
    config, folder = file.config, file.path.resolve().parent
    if config["name"] != folder.name:
        problem = (
            f'the name must be that of the folder. Remove the line, or write: name: "{folder.name}"'
        )
        yield Finding(file.line_of("name", config["name"]), problem)
    if config.get("max_batch_size", 0) < 0:
        yield Finding(
            file.line_of("max_batch_size"), "it cannot be negative. Write: max_batch_size: 64"
        )
    if not stored_versions(folder):
        yield Finding(0, f"there is no version folder. Put the model's files in {folder.name}/1/")
    name = config.get("default_model_filename") or "model.py"
    has_code = any(folder.glob(f"[0-9]*/{name}"))
    is_ensemble = "ensemble_scheduling" in config
    if is_python(file) and not has_code and not is_ensemble:
        yield Finding(file.line_of("backend"), f"there is no {name}. Put it in {folder.name}/1/")
    backend = config.get("backend", "")
    if has_code and name == "model.py" and backend not in ("", "python"):
        problem = f'there is a model.py, but the backend is "{backend}". Write: backend: "python"'
        yield Finding(file.line_of("backend"), problem, backend.lower() == "python")
    if is_python(file) and not config.get("input"):
        problem = 'the inputs are missing. Add: input { name: "x" data_type: ... }'
        yield Finding(0, problem, not file.text.strip())
    if config.get("platform") == "python":
        yield Finding(file.line_of("platform"), 'python is no platform. Write: backend: "python"')


def _placement(file: ConfigFile) -> Iterator[Finding]:
    config, folder = file.config, file.path.resolve().parent
    versions = served_versions(folder, config)
    if not versions and stored_versions(folder):
        problem = "it serves no version. Write: version_policy { latest { num_versions: 1 } }"
        yield Finding(file.line_of("version_policy"), problem)
    for version in versions:
        if not (folder / str(version)).is_dir():
            problem = f"there is no version {version}. Put its files in {folder.name}/{version}/"
            yield Finding(file.line_of("version_policy"), problem)
    for group in config.get("instance_group", ()):
        if group.get("gpus") and group.get("kind") in ("KIND_CPU", "KIND_MODEL"):
            yield Finding(file.line_of("gpus"), "only KIND_GPU takes it. Remove: gpus")
    for tensor in config.get("output", ()):
        if (name := tensor.get("label_filename")) and not (folder / name).is_file():
            problem = f"there is no {name}. Put it beside config.pbtxt"
            yield Finding(file.line_of("label_filename"), problem)


def _tensors(file: ConfigFile) -> Iterator[Finding]:
    for kind in ("input", "output"):
        names = set()
        for tensor in file.config.get(kind, ()):
            name, dims = tensor.get("name", ""), tensor.get("dims", [])
            line = file.line_of(kind, *filter(None, [name]))
            if not name or name in names:
                yield Finding(line, f'each {kind} needs a name of its own, as in: name: "x"')
            names.add(name)
            if "data_type" not in tensor:
                yield Finding(line, f"{kind} '{name}' has no type. Add: data_type: TYPE_FP32")
            if not dims or any(size == 0 or size < -1 for size in dims):
                problem = f"{kind} '{name}' has dims {dims}, expected sizes from 1 up, or -1"
                yield Finding(line, f"{problem}. For one value in each row, write: dims: [1]")
            elif "reshape" in tensor:
                shape, line = (
                    tensor["reshape"].get("shape", []),
                    file.line_of(kind, name, "reshape"),
                )
                if _sizes(shape) != _sizes(dims) or min(shape, default=1) < -1:
                    problem = f"{kind} '{name}' has a reshape of another size than its dims"
                    yield Finding(line, f"{problem}. Make them agree, between each -1 too")
                elif not shape and not file.config.get("max_batch_size"):
                    problem = "an empty reshape needs rows. Remove it, or add: max_batch_size: 64"
                    yield Finding(line, problem)


def _sizes(dims: list[int]) -> list[int]:
    """The number of values before, between and after the variable axes."""
    sizes = [1]
    for size in dims:
        if size == -1:
            sizes.append(1)
        else:
            sizes[-1] *= size
    return sizes


def _batching(file: ConfigFile, config: ModelConfig) -> Iterator[Finding]:
    if config.ensemble:
        return
    code = b"".join(each.read_bytes() for each in file.path.parent.glob("[0-9]*/*.py"))
    joins = "join" in config.parameters or b"join=" in code or b"Generator):" in code
    if config.max_batch_size == 0 and not joins:
        problem = (
            "with no max_batch_size, requests never share a call. Add: max_batch_size: 64, or to "
            'keep the clients as they are, add to the model: tb.Options(join="stack")'
        )
        yield Finding(file.line_of("max_batch_size"), problem, False)
    if is_python(file):
        for word, advice in config.batching_advice():
            line = file.line_of("input", word) if word in config.inputs else file.line_of(word)
            yield Finding(line, advice, False)
    yield from preferred_sizes(file)


def preferred_sizes(file: ConfigFile) -> Iterator[Finding]:
    most = file.config.get("max_batch_size", 0)
    for size in file.config.get("dynamic_batching", {}).get("preferred_batch_size", ()):
        if not 0 < size <= most:
            fix = f"Write sizes from 1 to {most}" if most else f"Add: max_batch_size: {size}"
            yield Finding(
                file.line_of("preferred_batch_size"), f"preferred_batch_size is {size}. {fix}"
            )


def _priority(file: ConfigFile, config: ModelConfig) -> Iterator[Finding]:
    batching, levels = file.config.get("dynamic_batching", {}), config.levels
    default = file.line_of("default_priority_level")
    if levels and not 1 <= config.default_level <= levels:
        problem = (
            f"the default level must be from 1 to {levels}. Write: default_priority_level: {levels}"
        )
        yield Finding(default or file.line_of("priority_levels"), problem)
    if config.default_level and not levels:
        problem = (
            f"a default level has no effect by itself. Add: priority_levels: {config.default_level}"
        )
        yield Finding(default, problem, False)
    if levels > 1 and batching.get("preserve_ordering"):
        problem = "it cannot go with priority levels. Remove: preserve_ordering"
        yield Finding(file.line_of("preserve_ordering"), problem)
    for level in map(int, batching.get("priority_queue_policy", ())):
        if not 1 <= level <= levels:
            problem = f"a policy names level {level} of {levels}. Add: priority_levels: {level}"
            yield Finding(file.line_of("priority_queue_policy"), problem, bool(levels))


def _parameters(file: ConfigFile, config: ModelConfig) -> Iterator[Finding]:
    for key, value in config.parameters.items():
        line = file.line_of("parameters", key)
        try:
            with_parameters(Options(), {key: value})
        except ConfigError as error:
            yield Finding(line, str(error))
        close = difflib.get_close_matches(key.lower(), _KEYS, 1, 0.85)
        if close and key not in _KEYS:
            yield Finding(
                line, f'"{key}" is no option. If you meant one, write: key: "{close[0]}"', False
            )


def _batch_strategy(file: ConfigFile, config: ModelConfig) -> Iterator[Finding]:
    has_budget = _strategy.BUDGET_KEY in config.parameters
    line = file.line_of(_strategy.BUDGET_KEY if has_budget else "priority_levels")
    try:
        _strategy.max_list_elements(config.parameters)
    except ConfigError as error:
        yield Finding(line, str(error))
    if advice := _strategy.budget_advice(file.config):
        yield Finding(line, advice, False)
    if not (has_budget or is_python(file)):  # other backends have no use for a request's level
        return
    folder, backend = file.path.parent, DEFAULT_BACKENDS / (file.config.get("backend") or "python")
    for advice in dict.fromkeys(
        _strategy.absence_advice(folder / str(version), file.config, backend)
        for version in served_versions(folder, file.config)
    ):
        if advice:
            yield Finding(line, advice, False)


def is_whole(file: ConfigFile) -> bool:
    inputs, outputs = file.config.get("input", ()), file.config.get("output", ())
    tensors = (*inputs, *outputs)
    return bool(inputs and outputs) and all("dims" in t and "data_type" in t for t in tensors)


def may_auto_complete(file: ConfigFile) -> bool:
    """Whether the model's code has, or inherits from `tb.Generator`, a way to add to the config."""
    marks = [b"auto_complete_config"] if is_whole(file) else [b"auto_complete_config", b"Generator"]
    sources = (each.read_bytes() for each in file.path.parent.glob("[0-9]*/*.py"))
    return is_python(file) and any(mark in source for source in sources for mark in marks)


def is_python(file: ConfigFile) -> bool:
    backend = file.config.get("backend") or file.config.get("platform")
    return backend == "python" or (not backend and any(file.path.parent.glob("[0-9]*/model.py")))
