"""Finds the mistakes in how an ensemble joins its steps."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..._spec.pbtxt import ConfigFile, Finding, served_versions

_Config = Mapping[str, Any]


class _Tensor(NamedTuple):
    """What one config says of a tensor that passes between steps."""

    place: str
    data_type: str
    dims: list[int]
    has_rows: bool

    @property
    def shape(self) -> list[int]:
        return [-1] * self.has_rows + self.dims

    def __str__(self) -> str:
        return f"{self.data_type} {self.shape} as {self.place}"


def steps_of(file: ConfigFile) -> list[str]:
    return list(dict.fromkeys(step.get("model_name", "") for step in _steps(file)))


def lint_ensemble(file: ConfigFile, models: Mapping[str, _Config]) -> list[Finding]:
    """`models` has the config of each step that could be read."""
    if "ensemble_scheduling" not in file.config:
        return []
    findings = [*_settings(file), *_flow(file), *_fit(file, models), *_priority(file, models)]
    return sorted(findings, key=lambda finding: finding.line)


def _steps(file: ConfigFile) -> list[_Config]:
    return list(file.config.get("ensemble_scheduling", {}).get("step", []))


def _settings(file: ConfigFile) -> Iterator[Finding]:
    if file.config.get("platform") != "ensemble" or file.config.get("backend"):
        line = file.line_of("backend") or file.line_of("platform")
        yield Finding(
            line, 'an ensemble has a platform and no backend. Write: platform: "ensemble"'
        )
    for key in ("instance_group", "optimization", "model_warmup"):
        if key in file.config:
            yield Finding(file.line_of(key), f"an ensemble has no {key}. Move it to its steps")


def _flow(file: ConfigFile) -> Iterator[Finding]:
    """Every tensor must be written once, from the inputs on, and then be used."""
    inputs, outputs = ({t["name"] for t in file.config.get(k, ())} for k in ("input", "output"))
    reads = [set(step.get("input_map", {}).values()) for step in _steps(file)]
    writes = [list(step.get("output_map", {}).values()) for step in _steps(file)]
    if not (reads and all(reads) and all(writes)):
        problem = "it needs steps, and each needs an input_map and an output_map"
        yield Finding(file.line_of("ensemble_scheduling"), problem)
    ready = set(inputs)
    for _ in reads:  # Each round lets at least one more step run, if any can.
        ready.update(*(made for read, made in zip(reads, writes, strict=True) if read <= ready))
    written, used = [name for made in writes for name in made], outputs.union(*reads)
    for name in sorted({*inputs, *used, *written}):
        if written.count(name) > 1:
            problem = "is in several output_maps. Give each a name of its own"
        elif name not in ready:
            problem = "cannot be made from the ensemble's inputs. Check the values of the maps"
        elif name not in used:
            problem = "is never used. Remove it, or map it to a step or an output"
        else:
            continue
        yield Finding(file.line_of(name), f"tensor '{name}' {problem}")


def _fit(file: ConfigFile, models: Mapping[str, _Config]) -> Iterator[Finding]:
    """A step must have the tensors that are mapped to it, with their types and shapes."""
    rows, known = file.config.get("max_batch_size", 0), {}
    for kind in ("input", "output"):
        for each in file.config.get(kind, ()):
            # Steps see the ensemble's tensors after its reshape, and it sees theirs before theirs.
            dims = each["reshape"].get("shape", []) if "reshape" in each else each["dims"]
            place = f"the ensemble's {kind}" + ", after its reshape" * ("reshape" in each)
            known[each["name"]] = _Tensor(place, each["data_type"], dims, rows > 0)
    for step in (each for each in _steps(file) if each.get("model_name") in models):
        name = step["model_name"]
        line, step_rows = file.line_of("model_name", name), models[name].get("max_batch_size", 0)
        version = int(step.get("model_version", 0))
        folder = file.path.parent.resolve().parent / name
        if version != -1 and version not in served_versions(folder, models[name]):
            problem = f"step '{name}' serves no version {version}. Write: model_version: -1"
            yield Finding(line, problem)
        if 0 < step_rows < rows:
            problem = f"step '{name}' takes only {step_rows} rows"
            yield Finding(line, f"{problem}. Write here: max_batch_size: {step_rows}")
        for kind in ("input", "output"):
            tensors = {each["name"]: each for each in models[name].get(kind, ())}
            mapped = step.get(f"{kind}_map", {})
            for key in mapped.keys() - tensors.keys():
                problem = f"step '{name}' has no {kind} '{key}', expected one of {list(tensors)}"
                yield Finding(line, problem)
            for key, each in tensors.items():
                if key in mapped:
                    place = f"{kind} '{key}' of '{name}'"
                    own = _Tensor(place, each["data_type"], each["dims"], step_rows > 0)
                    if not _agree(first := known.setdefault(mapped[key], own), own):
                        problem = f"tensor '{mapped[key]}' is {first}, but {own}. Make them agree"
                        yield Finding(line, problem)
                elif kind == "input" and not each.get("optional"):
                    fix = f'Add: input_map {{ key: "{key}" value: "..." }}'
                    yield Finding(line, f"step '{name}' does not get its input '{key}'. {fix}")


def _agree(first: _Tensor, second: _Tensor) -> bool:
    """A model without rows may have their axis among its dims."""
    return first.data_type == second.data_type and any(
        len(left) == len(right)
        and all(-1 in (a, b) or a == b for a, b in zip(left, right, strict=True))
        for left, right in ((first.dims, second.dims), (first.shape, second.shape))
    )


def _priority(file: ConfigFile, models: Mapping[str, _Config]) -> Iterator[Finding]:
    levels = {
        name: config.get("dynamic_batching", {}).get("priority_levels", 0)
        for name, config in models.items()
        if "ensemble_scheduling" not in config
    }
    most = max(levels.values(), default=0)
    for name in (name for name, count in levels.items() if count < most):
        problem = (
            f"step '{name}' loses priority: it has {levels[name]} levels, and another step {most}. "
            f"Write in its config: dynamic_batching {{ priority_levels: {most} "
            f"default_priority_level: {most} }}"
        )
        yield Finding(file.line_of("model_name", name), problem, False)
