"""Template rendering and image encoding for self-contained HTML pages."""

from base64 import b64encode
from io import BytesIO
from typing import Any

import jinja2
import numpy as np
import PIL.Image


def render_template(template: str, **values: Any) -> str:
    """Fill a template of this directory. Every value is escaped."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("voxbook", "visualization"), autoescape=True)
    return templates.get_template(template).render(**values)


def encode_image(raster: np.ndarray, image_format: str, **options: Any) -> bytes:
    """A grey or RGB image in [0, 1], in one of Pillow's formats."""
    buffer = BytesIO()
    PIL.Image.fromarray((255 * raster).round().astype(np.uint8)).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_data_url(raster: np.ndarray, image_format: str, **options: Any) -> str:
    return f"data:image/{image_format};base64," + b64encode(encode_image(raster, image_format, **options)).decode()
