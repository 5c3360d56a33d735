"""Finds the model in a file, a folder or a zip archive, and the external data that it may read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halfcheck.service.audit.errors import UnusableInputError
from halfcheck.service.audit.models.files import files_in, listing, reading, relative_parts, shown, unpacked
from halfcheck.service.audit.models.recognize import is_lfs_pointer, is_zip, recognize


@contextmanager
def model_file(path: Path) -> Iterator[Path]:
    """The model's file, which exists until the block ends."""
    with reading(path):
        if path.is_dir():
            yield _only_model(path, path)
        elif is_zip(path) and not recognize(path):
            with unpacked(path) as folder:
                yield _only_model(folder, path)
        else:
            yield path


def _only_model(folder: Path, given: Path) -> Path:
    models = [file for file in files_in(folder) if file.suffix.lower() == ".onnx"]
    if not models:
        raise UnusableInputError(f"{shown(given)} holds no .onnx file.")
    if len(models) > 1:
        names = listing([file.relative_to(folder).as_posix() for file in models])
        raise UnusableInputError(f"{shown(given)} holds {len(models)} models ({names}): give one of them.")
    return models[0]


def external_file(model: Path, location: str) -> Path:
    """The file that `model` means by `location`, if it is the model's own."""
    parts = relative_parts(location)
    # The second place differs when the model is a link, such as `latest.onnx`. The third is where an
    # upload leaves a file, because HTTP clients send its name without its folder.
    places = ((model.parent, parts), (model.resolve().parent, parts), (model.parent, parts and parts[-1:]))
    for folder, below in places:
        file = folder.joinpath(*below or ())
        if parts is not None and not file.is_file():
            continue
        if parts is None or not any(file.resolve().is_relative_to(root) for root in _own_folders(folder)):
            raise UnusableInputError(
                f"The model's external data {shown(Path(location))} lies outside the model's folder, "
                "so it is not read."
            )
        if is_lfs_pointer(file):
            raise UnusableInputError(
                f"The external data file '{location}' is a Git LFS pointer: fetch it with `git lfs pull`."
            )
        return file
    raise UnusableInputError(
        f"The model needs the external data file '{location}', which is missing: "
        f"keep it beside {shown(model)}, and upload both."
    )


def _own_folders(folder: Path) -> Iterator[Path]:
    folder = folder.resolve()
    yield folder
    # In a Hugging Face cache, CACHE/REPOSITORY/snapshots/REVISION/ holds only links. They lead to
    # REPOSITORY/blobs/, and from there on to CACHE/blobs/ if repositories share their files.
    for parent in folder.parents:
        if parent.name == "snapshots":
            yield parent.parent / "blobs"
            yield parent.parent.parent / "blobs"
