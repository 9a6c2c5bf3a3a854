"""Opening images as people keep them, with errors that name the file."""

import hashlib
import io
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from datasets import Dataset
from datasets import Image as ImageFeature
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from pillow_heif import register_heif_opener
from tqdm.auto import tqdm

from .columns import require_dataset

MAX_PIXELS = 80_000_000
# Pillow goes by the content, and would hand an EPS file to Ghostscript.
FORMATS = ("JPEG", "PNG", "AVIF", "HEIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")
IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
UNREADABLE_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".crw", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"),
    *(".dcm", ".eps", ".exr", ".fits", ".j2k", ".jp2", ".jxl", ".pcx", ".psd", ".svg", ".tga", ".xcf"),
)
# The values that stand for white in images of more than 8 bits.
WHITES = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)


register_heif_opener()


def open_image(source: str | os.PathLike | Image.Image) -> Image.Image:
    """A file or a Pillow image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    if isinstance(source, Image.Image):
        with _errors_naming(getattr(source, "filename", None) or f"of {source.width} by {source.height} pixels"):
            return _as_shown(source)
    with _reading(os.fspath(source), None) as (_, image):
        return _decoded(image)


def open_upload(name: str, content: bytes) -> Image.Image:
    """The same for a file that is only in memory."""
    with _reading(name, content) as (_, image):
        return _decoded(image)


def holds_images(data: Dataset, column: str) -> bool:
    require_dataset(data)
    return column in data.column_names or any(isinstance(each, ImageFeature) for each in data.features.values())


class ImageColumn:
    """A column of `datasets.Image` or of paths, read one image at a time.

    It does not use `datasets`' decoding, which names no broken file and has no limit that refuses a huge one.
    """

    def __init__(self, data: Dataset, column: str = "image") -> None:
        require_dataset(data)
        if column not in data.column_names:
            raise ValueError(f"The data set has no column {column!r}. Its columns are {data.column_names}.")
        self._column, self._rows = column, data.with_format("arrow", columns=[column])

    def __len__(self) -> int:
        return len(self._rows)

    def paths(self) -> list[str | None]:
        return [self.cell(row)[0] for row in range(len(self))]

    def names(self) -> list[str]:
        """What a table calls each image: its path, or if it is no file, the start of its digest."""
        cells = map(self.cell, range(len(self)))
        return [
            str(path) if content is None else f"#{hashlib.sha256(content).hexdigest()[:16]}" for path, content in cells
        ]

    def digests(self, rows: Sequence[int] | None = None) -> list[str]:
        """A hash of each file's content. It reads the headers too, to find most bad files before any slow work."""
        digests = []
        for row in tqdm(range(len(self)) if rows is None else rows, desc="Checking images", delay=2, leave=False):
            with _reading(*self._source(row)) as (file, _):
                file.seek(0)
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]
        return digests

    def by_digest(self, rows: Sequence[int] | None = None) -> tuple[list[str], Callable[[str], Image.Image]]:
        """The digests of `rows`, by default all, as keys for a cache; and a function that opens an image by one."""
        rows = range(len(self)) if rows is None else rows
        digests = self.digests(rows)
        row_of = dict(zip(digests, rows, strict=True))
        return digests, lambda digest: self.open(row_of[digest])

    def open(self, row: int) -> Image.Image:
        """As `open_image` gives it."""
        with _reading(*self._source(row)) as (_, image):
            return _decoded(image)

    def cell(self, row: int) -> tuple[str | None, bytes | None]:
        cell = self._rows[row][self._column][0].as_py()
        if isinstance(cell, str):
            return cell, None
        if isinstance(cell, dict) and (cell.get("path") or cell.get("bytes")):
            return cell.get("path"), cell.get("bytes")
        raise ValueError(f"Row {row} of the column {self._column!r} holds {cell!r:.80}, which is not an image.")

    def _source(self, row: int) -> tuple[str, bytes | None]:
        path, content = self.cell(row)
        return str(path) if content is None else f"in row {row} of the column {self._column!r}", content


@contextmanager
def _reading(name: str, content: bytes | None) -> Iterator[tuple[BinaryIO, Image.Image]]:
    """Without `content`, `name` is a path."""
    with _errors_naming(name), open(name, "rb") if content is None else io.BytesIO(content) as file:
        # Many RAW files are TIFFs, of which Pillow would read the thumbnail.
        if name.lower().endswith(UNREADABLE_SUFFIXES):
            raise ValueError("its format is not read. Save it as JPEG or PNG")
        image = Image.open(file, formats=FORMATS)
        _check_size(image)
        yield file, image


@contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        limit = f"the limit of {MAX_PIXELS:,} pixels"
        raise ValueError(f"The image {name} has more than {limit}. Scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"The image {name} is broken, or none of {', '.join(FORMATS)}.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise ValueError(f"Cannot read the image {name}: {error}.") from error


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _decoded(image: Image.Image) -> Image.Image:
    # Of 16-bit color Pillow keeps the upper 8 bits, and says so only before it decodes.
    is_deep_color = "RGB;16" in str(getattr(image, "tile", ""))
    shown = _as_shown(image)
    return _in_eight_bits(np.asarray(shown, np.uint16) * 257) if is_deep_color else shown


def _as_shown(stored: Image.Image) -> Image.Image:
    _check_size(stored)
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        values, tags = np.asarray(image), getattr(stored, "tag_v2", None)
        # Pillow reads a TIFF's unsigned 32 bits as signed.
        is_unsigned = image.mode == "I" and tags and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,)
        image = _in_eight_bits(values.view(np.uint32) if is_unsigned else values)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # a file's comments would go on into a report's thumbnails
    return image


def _in_eight_bits(values: NDArray) -> Image.Image:
    """On the scale of the first white that holds the values, or stretched if they fill under a quarter of it."""
    known = values[np.isfinite(values)]
    if not known.size:
        raise ValueError("none of its pixels is a finite number")
    # A hot pixel, or a number that stands for "no data", must not set the scale.
    low, high = map(float, np.quantile(known, [0.005, 0.995], method="nearest"))
    if low == high:
        low, high = float(known.min()), float(known.max())
    white = next((white for white in WHITES if high <= white), high)
    if low == high or (low >= 0 and high - low >= white / 4):
        low, high = 0, white
    scaled = (values.astype(np.float64).clip(low, high) - low) * (255 / (high - low))
    return Image.fromarray(np.nan_to_num(scaled).round().astype(np.uint8))


def as_images(inputs: Collection[Any]) -> ImageColumn:
    """From paths and Pillow images."""
    for row, each in enumerate(inputs):
        if not isinstance(each, str | os.PathLike | Image.Image):
            raise TypeError(f"Input {row} is a {type(each).__name__}, not an image or the path of one.")
    # By its pixels, since a Pillow image may have been changed since its file was opened.
    cells = [open_image(each) if isinstance(each, Image.Image) else os.fspath(each) for each in inputs]
    return ImageColumn(Dataset.from_dict({"image": list(map(ImageFeature().encode_example, cells))}))
