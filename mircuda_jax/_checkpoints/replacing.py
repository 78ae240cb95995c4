"""Replaces the checkpoint in a folder, all at once as far as `load_safetensors` can tell.

A checkpoint is several files, and only one can be renamed at a time. So while they are swapped, a
subfolder holds links to the earlier ones, and is what readers read. Its removal is the commit.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from mircuda_jax._checkpoints.config import OWN_FILES

_EARLIER, _SCRATCH = ".earlier-checkpoint", ".unfinished-save"
_MODEL = re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")


def last_whole(path: Path) -> Path:
    """`path`, which is a folder or a file in it, or its earlier self if a save was cut short."""
    if (path / _EARLIER).is_dir():
        return path / _EARLIER
    if (path.parent / _EARLIER).is_dir() and _is_replaced(path):
        return path.parent / _EARLIER / path.name
    return path


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder. If all goes well, its files then replace `folder`'s checkpoint."""
    scratch = folder / _SCRATCH
    shutil.rmtree(scratch, ignore_errors=True)
    (new := scratch / "new").mkdir(parents=True)
    try:
        _roll_back(folder)
        yield new
        for file in new.iterdir():
            _flush(file)
        _keep_earlier(folder)
        _swap_in(new, folder)
    except BaseException:
        with contextlib.suppress(OSError):  # the earlier files then stay where readers find them
            _roll_back(folder)
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_replaced(file: Path) -> bool:
    return file.name in ("config.json", *OWN_FILES) or bool(_MODEL.fullmatch(file.name))


def _keep_earlier(folder: Path) -> None:
    files = [x for x in folder.iterdir() if _is_replaced(x) or ".safetensors" in x.name]
    _links_to(files, folder).replace(folder / _EARLIER)
    _flush(folder)


def _roll_back(folder: Path) -> None:
    if (earlier := folder / _EARLIER).is_dir():
        _swap_in(_links_to(list(filter(_is_replaced, earlier.iterdir())), folder), folder)


def _swap_in(source: Path, folder: Path) -> None:
    """Moves `source`'s files into `folder`, removes the rest of its checkpoint, and commits."""
    names = sorted(file.name for file in source.iterdir())
    for name in names:
        (source / name).replace(folder / name)
    for file in list(filter(_is_replaced, folder.iterdir())):
        if file.name not in names:
            file.unlink()
    _flush(folder)
    (folder / _EARLIER).replace(_empty_scratch(folder, "discarded"))


def _links_to(files: list[Path], folder: Path) -> Path:
    links = _empty_scratch(folder, "links")
    links.mkdir()
    for file in filter(Path.is_file, files):
        try:
            os.link(file.resolve(), links / file.name)
        except OSError:  # a mounted bucket has no hard links
            shutil.copy(file, links / file.name)
    return links


def _empty_scratch(folder: Path, name: str) -> Path:
    shutil.rmtree(path := folder / _SCRATCH / name, ignore_errors=True)
    return path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
