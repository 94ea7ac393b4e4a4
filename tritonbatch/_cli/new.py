"""Write a config and a model.py that serve as they are.

With --from, they serve that Hugging Face model or LoRA adapter: an embedder, a reranker, a text
generator, Whisper, or a model for any pipeline task that takes one text, image or recording.

Nothing is overwritten. A template of several models puts the others beside MODEL_DIR.
A model with priority levels also gets the batch strategy; see `plugin`.
"""

import argparse
import contextlib
import re
import shlex
import shutil
import sys
from pathlib import Path

from .._errors import ToolError
from .._strategy import FILE_NAME
from .pretrained.drafts import make_draft
from .pretrained.tasks import TASKS
from .tools import strategy


def _templates() -> dict[str, Path]:
    # An editable install keeps built files apart from the sources, so every part is searched.
    package = sys.modules["tritonbatch"].__path__
    configs = (each for part in package for each in Path(part).glob("_templates/*/config.pbtxt"))
    return {config.parent.name: config.parent for config in sorted(configs)}


def configure(parser: argparse.ArgumentParser) -> None:
    templates = _templates()
    parser.add_argument("directory", type=Path, metavar="MODEL_DIR", help="such as models/my_model")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--from", dest="model", metavar="NAME", help="a model's name on the hub, or its folder"
    )
    source.add_argument(
        "--template",
        choices=templates,
        default="ragged",
        metavar="NAME",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--task",
        metavar="NAME",
        help=f"with --from, where the model's files leave it open: {', '.join(TASKS)}",
    )
    parser.add_argument(
        "--dtype",
        choices=("fp32", "int8", "bf16", "fp16"),
        help="with --from, the type in which it multiplies; the others trade precision for speed",
    )
    parser.add_argument(
        "--revision", metavar="REV", help="with --from, the hub's branch, tag or commit to pin"
    )
    parser.add_argument(
        "--copy-weights",
        action="store_true",
        help="with --from, put the model's files into the folder, which then needs no network",
    )
    parser.epilog = "templates:\n" + "\n".join(
        f"  {name:9}" + (folder / "config.pbtxt").read_text().partition("\n")[0].lstrip("#")
        for name, folder in templates.items()
    )


def _files(template: Path, directory: Path) -> dict[Path, str]:
    """The text for each path. Other models lie under steps/, and are renamed after the new one."""
    steps = {
        step.name: step.name.replace(template.name, directory.name, 1)
        for step in template.glob("steps/*")
    }
    files = {}
    for source in sorted(each for each in template.rglob("*") if each.is_file()):
        first, *rest = source.relative_to(template).parts
        if "__pycache__" in rest:
            continue
        text = source.read_text()
        for old, new in steps.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        parts = (steps[rest[0]], *rest[1:]) if first == "steps" else (directory.name, first, *rest)
        files[directory.parent.joinpath(*parts)] = text
    return files


def _add_strategy(directory: Path) -> None:
    """Gives a model the strategy, unless Triton would find one already."""
    if not strategy.present(directory, {"backend": "python"}, strategy.DEFAULT_BACKENDS):
        strategy.write_copy(directory / FILE_NAME)
        print(f"wrote {directory / FILE_NAME}")


def run(options: argparse.Namespace) -> int:
    directory = options.directory
    if directory.name in ("", ".."):
        directory = directory.resolve()
    if not re.fullmatch(r"\w[\w.-]*", directory.name, re.ASCII):
        raise ToolError(
            f"the name is '{directory.name}', expected letters, digits, '_', '-' or '.'"
        )
    for flag in ("task", "dtype", "revision", "copy_weights"):
        if getattr(options, flag) and not options.model:
            raise ToolError(
                f"got --{flag.replace('_', '-')} by itself, expected it with --from NAME"
            )
    copies = {}
    if options.model:
        choices = (options.revision, options.task, options.dtype, options.copy_weights)
        draft = make_draft(options.model, *choices)
        files = {directory / name: text for name, text in draft.files.items()}
        copies = {directory / name: source for name, source in draft.copies.items()}
        print(f"'{options.model}' is served for the task {draft.task}")
    else:
        files = _files(_templates()[options.template], directory)
    for path in (*files, *copies):
        if path.exists() or path.is_symlink():
            raise ToolError(f"{path} exists already, so nothing was written")
    with contextlib.ExitStack() as undoing:  # Half of the weights would only block the next try.
        for path, source in copies.items():
            undoing.callback(shutil.rmtree, path, ignore_errors=True)
            source.copy_to(path)
        undoing.pop_all()
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        print(f"wrote {path}")
    for path, text in files.items():
        if path.name == "config.pbtxt" and re.search(r"(?m)^[^#\n]*priority_levels", text):
            _add_strategy(path.parent)
    print("\nNext:" if options.model else "\nEdit them, and then:")
    print(f"  tritonbatch check {shlex.quote(str(directory))}")
    print(f"  tritonbatch serve {shlex.quote(str(directory.parent))}")
    return 0
