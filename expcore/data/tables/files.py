"""Finds and reads the file of each split that has one."""

from pathlib import Path, PurePath

from expcore.data.tables.options import Form, TableOptions
from expcore.data.tables.sheet import Sheet
from expcore.data.tables.sources import read_file
from expcore.errors import UserError, listing, suggestion


def read_sheets(path: Path, options: TableOptions) -> dict[str, Sheet]:
    """Read the file of each split that has one. The training file comes first."""
    files, form = _files(path, options), Form(options.header, options.missing, options.decimal)
    expected = [[options.label]] if form.header is True else [] if form.header is False else [form.header]
    first = read_file(files.pop("train"), form, expected)
    return {"train": first, **{name: read_file(file, form, [first.names]) for name, file in files.items()}}


def _files(path: Path, options: TableOptions) -> dict[str, Path]:
    given = {"train": options.train, "val": options.val, "test": options.test}
    names = {split: name for split, name in given.items() if isinstance(name, str)}
    if not path.exists():
        raise UserError(f"{path.as_posix()} does not exist. Correct data.path, or fetch the data (dvc pull).")
    if not path.is_dir():
        if names:
            split, name = next(iter(names.items()))
            raise UserError(
                f"data.params.{split} names a file, {name!r}, so data.path must be the folder that holds "
                "the files, with the training file named in data.params.train."
            )
        return {"train": path}

    present = sorted(each.name for each in path.iterdir() if not each.name.startswith("."))
    if "train" not in names:
        raise UserError(
            f"data.path is a folder, {path.as_posix()}. Name the training file in data.params.train. "
            f"The folder holds {listing(present) or 'nothing'}."
        )
    files: dict[str, Path] = {}
    for split, name in names.items():
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise UserError(
                f"data.params.{split} is {name!r}, outside data.path, where DVC would miss a change to it. "
                f"Move the file into {path.as_posix()} and give its name there."
            )
        if not (path / name).is_file():
            raise UserError(
                f"{path.as_posix()} has no file {name!r} (data.params.{split}).{suggestion(name, present)}"
            )
        if path / name in files.values():
            raise UserError(f"data.params.{split} names {name!r}, as another split does. Give each its own.")
        files[split] = path / name
    return files
