"""Where a dataset is, whether it is named by its id or by its folder. Nothing is ever downloaded."""

import os
from pathlib import Path

from minari.dataset.minari_dataset import DATASET_ID_RE
from minari.storage.datasets_root_dir import get_dataset_path

from replaydb._core.errors import FileMissing, InvalidInput


def is_id(name: str) -> bool:
    parts = DATASET_ID_RE.fullmatch(name)
    return bool(parts and parts["version"])


def data_folder(name: str) -> Path:
    """The folder with the dataset's metadata.json."""
    folder = Path(name) if os.path.isdir(name) or not is_id(name) else get_dataset_path(name)
    for candidate in folder / "data", folder:
        if (candidate / "metadata.json").is_file():
            return candidate
    advice = f"; `minari download {name}` fetches a published one" * is_id(name)
    raise FileMissing(f"there is no Minari dataset in {folder}{advice}")


def new_place(name: str) -> tuple[str, Path]:
    """The id and the folder of a dataset that is to be written."""
    folder = Path(os.path.abspath(get_dataset_path(name) if is_id(name) else name))
    if os.path.lexists(folder):
        raise InvalidInput(f"{folder} exists, and a Minari dataset is never written over. Raise its version.")
    root = os.path.abspath(get_dataset_path())
    dataset_id = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else folder.name
    if not is_id(dataset_id):
        raise InvalidInput(
            f"Minari names a dataset like 'walks/random-v0', with a version; got {name!r}. "
            "Give such an id, or a folder whose name is one, such as './random-v0'."
        )
    return dataset_id, folder
