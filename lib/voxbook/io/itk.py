"""Calls into SimpleITK's readers and writers: one at a time, with one clear error, and with no warning hidden."""

import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

from voxbook.base.errors import InputError, emit_warning
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Metadata
from voxbook.io.image_file import ImageFile, get_millimetres, list_data_paths

_UNREADABLE_MESSAGE = "it is not an image in a known format, or it is damaged or truncated"
_LOCK = threading.RLock()  # ITK's HDF5 library is not thread-safe, and its logger is global
_MAX_HEADER_BYTES = 2**20


class _MessageCollector(sitk.LoggerBase):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def DisplayText(self, text: str) -> None:
        self.messages.append(text.strip().splitlines()[-1])


@contextmanager
def access_file(path: Path, error_message: str, lower_suffix: bool = False) -> Iterator[tuple[str, list[str]]]:
    """Yield a file name that ITK accepts for `path`, and the list that collects ITK's warnings.

    ITK's many-line exception becomes `InputError(error_message)`, with the original as its cause. Warnings that the
    block leaves in the list are raised as `InputWarning`.

    Args:
        lower_suffix: Whether the name's suffix must be in lower case, for a reader that ITK selects by the suffix.
    """
    with _LOCK, _get_accepted_name(path, lower_suffix) as name:
        collector, was_displaying = _MessageCollector(), sitk.ProcessObject.GetGlobalWarningDisplay()
        original_logger = collector.SetAsGlobalITKLogger()
        sitk.ProcessObject.SetGlobalWarningDisplay(True)
        try:
            yield name, collector.messages
        except RuntimeError as error:
            raise InputError(error_message) from error
        finally:
            sitk.ProcessObject.SetGlobalWarningDisplay(was_displaying)
            original_logger.SetAsGlobalITKLogger()
    for message in dict.fromkeys(collector.messages):
        emit_warning(f"{path}: {message}")


@contextmanager
def _get_accepted_name(path: Path, lower_suffix: bool) -> Iterator[str]:
    """SimpleITK aborts the process on a name that is not UTF-8, so such a path is reached through a symbolic link."""
    surrogates = re.compile("[\ud800-\udfff]")
    name = surrogates.sub("_", path.stem + path.suffix.lower() if lower_suffix else path.name)
    if name == path.name and not surrogates.search(str(path)):
        yield str(path)
        return
    with TemporaryDirectory() as directory:
        link = Path(directory, name)
        if not surrogates.search(str(path)):  # copied, as Windows restricts symbolic links
            yield str(shutil.copyfile(path, link))
        elif name == path.name:  # linking the parent keeps detached data files reachable
            link.symlink_to(path.absolute().parent)
            yield str(link / path.name)
        else:
            link.symlink_to(path.absolute())
            yield str(link)


def open_itk(path: Path, image_io: str = "") -> ImageFile:
    """MetaImage, and the rarer formats that only ITK reads."""
    is_metaimage, reader = path.suffix.lower() in (".mha", ".mhd"), sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if is_metaimage else image_io)  # ITK recognizes only lower-case suffixes
    with access_file(path, _UNREADABLE_MESSAGE) as (name, _):
        reader.SetFileName(name)
        reader.ReadImageInformation()

    def read_array() -> np.ndarray:
        with access_file(path, _UNREADABLE_MESSAGE) as (name, _):
            reader.SetFileName(name)
            return sitk.GetArrayFromImage(reader.Execute())

    data_paths, unit = [], ""
    if is_metaimage:
        with path.open("rb") as file:
            entry = re.search(rb"^\s*ElementDataFile\s*=(.*)", text := file.read(_MAX_HEADER_BYTES), re.M)
        if entry and entry[1].strip().upper() != b"LOCAL":
            data_paths = list_data_paths(path, os.fsdecode(entry[1]), os.fsdecode(text[entry.end() :]).splitlines())
        if entry and (units := re.search(rb"^\s*DistanceUnits\s*=\s*(\w+)", text[: entry.start()], re.M)):
            unit = units[1].decode()  # ITK ignores it
    image_file = _build_image_file(reader, reader.GetNumberOfComponents(), read_array, data_paths)
    image_file.to_world[:-1] *= get_millimetres(unit)
    return image_file


def convert_sitk(image: sitk.Image) -> ImageFile:
    return _build_image_file(image, image.GetNumberOfComponentsPerPixel(), lambda: sitk.GetArrayFromImage(image), [])


def _build_image_file(
    source: sitk.Image | sitk.ImageFileReader,
    component_count: int,
    read_array: Callable[[], np.ndarray],
    data_paths: list[Path],
) -> ImageFile:
    size, dtype = source.GetSize(), sitk.GetArrayFromImage(sitk.Image([1, 1], source.GetPixelID())).dtype
    channel_count, axes = 1 if dtype.kind == "c" else component_count, [*range(min(len(size), 3)), -1]
    to_world = Grid.of(size[::-1], source.GetSpacing(), source.GetOrigin(), source.GetDirection()).to_world
    return ImageFile(
        size[::-1],
        dtype,
        to_world[np.ix_(axes, axes)],
        lambda: (array := read_array()).view(array.dtype.str),  # torch refuses `ulonglong`, an alias of uint64
        channel_count=channel_count,
        seconds=source.GetSpacing()[3] if len(size) > 3 else 1.0,
        metadata=Metadata(is_color=dtype == np.uint8 and channel_count in (3, 4)),
        data_paths=data_paths,
    )
