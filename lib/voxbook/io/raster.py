"""PNG, JPEG and BMP images, through Pillow and imagecodecs. A print resolution is not a pixel size, and is ignored."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import BmpImagePlugin, JpegImagePlugin, PngImagePlugin
from PIL import Image as PillowImage

from voxbook.base.errors import InputError, replace_errors
from voxbook.geometry.image import Metadata
from voxbook.io.image_file import ImageFile
from voxbook.io.itk import open_itk
from voxbook.io.limits import DAMAGED

# By the first bytes. The classes are used directly because `Image.open` refuses images that are within our own limit.
_READERS: dict[bytes, Any] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}


def open_raster(path: Path, labels: bool = False) -> ImageFile:
    """Alpha is dropped. A paletted image gives its indices if `labels` is set, and otherwise its colours."""
    with path.open("rb") as file:
        reader = _READERS.get(file.read(2))
    if reader is None:
        raise InputError(f"it is not a PNG, JPEG or BMP file, or {DAMAGED}")
    with replace_errors(DAMAGED), reader(path) as image:
        mode, shape, is_png = image.mode, image.size[::-1], image.format == "PNG"
        palette = tuple(image.palette.tobytes()) if mode == "P" and labels and is_png else None
        if is_png and image.n_frames > 1:
            raise InputError(f"it is an animated PNG of {image.n_frames} frames: save them as a TIFF stack")
    is_indexed = mode == "P" and labels
    is_color = not is_indexed and mode not in ("1", "L", "LA", "I;16")

    def read_array() -> np.ndarray:
        with replace_errors(DAMAGED), reader(path) as image:
            if not is_png or mode in ("1", "P"):
                return np.array(image if is_indexed else image.convert("RGB" if is_color else "L"))
            from imagecodecs import png_decode  # Pillow reduces 16-bit colour to 8 bits

            array = png_decode(path.read_bytes()).reshape(*shape, -1)
        return array[..., [0, 1, 2] if array.shape[-1] > 2 else [0, 0, 0]] if is_color else array[..., 0]

    to_world = np.eye(3)
    with suppress(InputError):  # only ITK reads PNG's physical scale, and it cannot open grey with alpha
        to_world = open_itk(path, "PNGImageIO").to_world if is_png else to_world
    metadata = Metadata(is_color, palette)
    return ImageFile(shape, np.dtype(np.uint16), to_world, read_array, None, 3 if is_color else 1, metadata=metadata)


def convert_for_png(array: np.ndarray) -> np.ndarray:
    """The same values in a type that PNG holds."""
    if array.dtype in (np.uint8, np.uint16):
        return array
    if array.dtype.kind == "c" or not (
        array.min() >= 0 and array.max().item() < 2**16 and (array == array.round()).all()
    ):
        raise InputError("PNG holds only integers from 0 to 65,535: use .tif or .nii.gz")
    return array.astype(np.uint8 if array.max() < 2**8 else np.uint16)


def write_paletted_png(path: Path, indices: np.ndarray, palette: tuple[int, ...]) -> None:
    image = PillowImage.fromarray(indices)
    image.putpalette(bytes(palette).ljust(3 * (int(indices.max()) + 1), b"\0"))  # a fill may exceed the palette
    image.save(path, "PNG", bits=8)
