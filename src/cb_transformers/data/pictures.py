"""Opening pictures as people keep them, with errors that name the file."""

import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from .columns import require_dataset

MAX_PIXELS = 80_000_000
PICTURE_SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
# Pillow goes by the content, and would hand an EPS file to Ghostscript.
FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")


def holds_pictures(data: Dataset, column: str) -> bool:
    require_dataset(data)
    return column in data.column_names or any(isinstance(each, ImageFeature) for each in data.features.values())


class Pictures:
    """A column of `datasets.Image` or of paths, read one picture at a time.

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
        return [self._cell(row)[0] for row in range(len(self))]

    def digests(self, rows: Sequence[int] | None = None) -> list[str]:
        """A hash of each file's content. It reads the headers too, to find most bad files before any slow work."""
        digests = []
        for row in tqdm(range(len(self)) if rows is None else rows, desc="Checking pictures", delay=2, leave=False):
            with self._reading(row) as (file, _):
                file.seek(0)
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]
        return digests

    def by_digest(self, rows: Sequence[int] | None = None) -> tuple[list[str], Callable[[str], Image.Image]]:
        """The digests of `rows`, by default all, as keys for a cache; and a function that opens a picture by one."""
        rows = range(len(self)) if rows is None else rows
        digests = self.digests(rows)
        row_of = dict(zip(digests, rows, strict=True))
        return digests, lambda digest: self.open(row_of[digest])

    def open(self, row: int) -> Image.Image:
        """The picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""
        with self._reading(row) as (_, stored):
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
                picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
            if picture.has_transparency_data:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            return picture.convert("RGB")

    def _cell(self, row: int) -> tuple[str | None, bytes | None]:
        cell = self._rows[row][self._column][0].as_py()
        if isinstance(cell, str):
            return cell, None
        if isinstance(cell, dict) and (cell.get("path") or cell.get("bytes")):
            return cell.get("path"), cell.get("bytes")
        raise ValueError(f"Row {row} of the column {self._column!r} holds {cell!r:.80}, which is not a picture.")

    @contextmanager
    def _reading(self, row: int) -> Iterator[tuple[BinaryIO, Image.Image]]:
        path, content = self._cell(row)
        name = path if content is None else f"in row {row} of the column {self._column!r}"
        too_large = f"The picture {name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
        try:
            with open(str(path), "rb") if content is None else io.BytesIO(content) as file:
                picture = Image.open(file, formats=FORMATS)
                if picture.width * picture.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield file, picture
        except Image.DecompressionBombError as error:
            raise ValueError(too_large) from error
        except Image.UnidentifiedImageError as error:
            raise ValueError(f"The picture {name} is broken, or none of {', '.join(FORMATS)}.") from error
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"Cannot read the picture {name}: {error}.") from error
