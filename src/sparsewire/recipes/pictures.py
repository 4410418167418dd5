"""Labelled images from IDX files or a folder per class, decoded once into one file that workers read pieces of."""

import logging
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from sparsewire.recipes.batches import Samples
from sparsewire.recipes.files import visible, walk
from sparsewire.recipes.idx import read_idx

_LOG = logging.getLogger(__name__)
_IDX_IMAGES = re.compile(r"images([-.])idx3(?=-ubyte(\.gz)?$)", re.IGNORECASE)
_TEST = re.compile(r"(^|[-_])(t10k|test|testing|val|valid|validation)($|[-_])", re.IGNORECASE)
_PHOTOS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic"}
_FOLDER_SIZE = 32
_BLOCK = 256


@dataclass(frozen=True)
class Pictures:
    """What `gather` wrote: one `[size, size, channels]` array of bytes for each label."""

    size: int
    channels: int
    classes: list[str]
    labels: np.ndarray
    sources: list[Samples]
    test: np.ndarray
    """The numbers of the images to evaluate on."""


@dataclass(frozen=True)
class _Part:
    images: np.ndarray | list[Path]
    names: list[str]


def is_idx(path: Path) -> bool:
    return bool(_IDX_IMAGES.search(path.name))


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in _PHOTOS


def idx_images(path: Path) -> np.ndarray:
    images = read_idx(path)
    if images.ndim != 3 or images.dtype != np.uint8 or not images.size:
        raise ValueError(
            f"{path} holds {images.dtype} of shape {images.shape}, not greyscale images of one byte a pixel"
        )
    return images


def gather(paths: Sequence[Path], size: int | None, out: BinaryIO) -> Pictures:
    """Write each path's images to `out`. A path without test images of its own has a tenth of its images held out."""
    found = [_find(path) for path in paths]
    parts = [part for training, test in found for part in training + test]
    arrays = [part.images for part in parts if isinstance(part.images, np.ndarray)]
    size = size or (max(8, *arrays[0].shape[1:]) if arrays else _FOLDER_SIZE)
    channels = 1 if len(arrays) == len(parts) else 3
    classes = sorted({name for part in parts for name in part.names}, key=_numbers_first)
    if len(classes) < 2:
        raise ValueError(f"there must be at least two classes, and there is only {classes[0]!r}")
    for part in parts:
        for block in decoded(part.images, size, channels):
            out.write(block.tobytes())
    sources, tests, first = [], [], 0
    for training, test in found:
        count, extra = (sum(len(part.names) for part in group) for group in (training, test))
        sources.append(Samples(first, count, 0 if extra else min(count // 10 or count // 2, 10_000)))
        tests += [sources[-1].evaluation(), first + count + np.arange(extra)]
        first += count + extra
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[name] for part in parts for name in part.names], np.int64)
    return Pictures(size, channels, classes, labels, sources, np.concatenate(tests))


def _numbers_first(name: str) -> tuple[float, str]:
    return int(name) if name.isdecimal() else np.inf, name


def _find(path: Path) -> tuple[list[_Part], list[_Part]]:
    """A path's training images and test images."""
    if not path.is_dir():
        if not is_idx(path):
            raise ValueError(f"{path} is neither a folder nor IDX images with a name like train-images-idx3-ubyte.gz")
        return [_idx_part(path)], []
    inside = visible(path)
    if idx := [file for file in inside if file.is_file() and is_idx(file) and not _is_unpacked(file)]:
        training = [file for file in idx if not _TEST.search(file.name)] or idx
        return [_idx_part(file) for file in training], [_idx_part(file) for file in idx if file not in training]
    splits = [folder for folder in inside if _has_classes(folder)]  # Else "train" may be a class, beside "bus".
    if training := [folder for folder in splits if folder.name.lower() in ("train", "training")]:
        return [*map(_folder_part, training)], [_folder_part(folder) for folder in splits if _TEST.search(folder.name)]
    return [_folder_part(path)], []


def _is_unpacked(file: Path) -> bool:
    """Unpacking often leaves the archive beside the plain file."""
    return file.suffix.lower() == ".gz" and file.with_suffix("").is_file()


def _has_classes(folder: Path) -> bool:
    return folder.is_dir() and any(path.is_dir() for path in visible(folder))


def _idx_part(path: Path) -> _Part:
    name = _IDX_IMAGES.sub(r"labels\1idx1", path.name).lower().removesuffix(".gz")
    matches = [file for file in visible(path.parent) if file.name.lower().removesuffix(".gz") == name]
    if not matches:
        raise ValueError(f"the labels for {path} are missing: there is no {name} or {name}.gz beside it")
    images, labels = idx_images(path), read_idx(matches[0])
    if labels.shape != images.shape[:1]:
        raise ValueError(f"{path} holds {len(images)} images, but {matches[0]} holds labels of shape {labels.shape}")
    return _Part(images, [*map(str, labels.tolist())])


def _folder_part(folder: Path) -> _Part:
    files = list(walk(folder))
    photos = [file for file in files if is_photo(file) and file.parent != folder]
    if not photos:
        raise ValueError(f"{folder} holds neither IDX files nor a folder of images for each class")
    if others := sorted(set(files) - set(photos)):
        _LOG.warning("Skipped %d files that are not images in a class's folder, such as %s", len(others), others[0])
    return _Part(photos, [file.relative_to(folder).parts[0] for file in photos])


def decoded(images: np.ndarray | Sequence[Path], size: int, channels: int) -> Iterator[np.ndarray]:
    """Blocks of `[count, size, size, channels]` bytes, from image files or from the greyscale images of an IDX file."""
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(images), _BLOCK):
            block = images[start : start + _BLOCK]
            if isinstance(block, np.ndarray) and block.shape[1:] == (size, size):
                yield block[..., None].repeat(channels, -1)
            else:
                yield np.stack(list(pool.map(partial(_decode, size=size, channels=channels), block)))


def _decode(source: Any, size: int, channels: int) -> np.ndarray:
    """Turned upright, laid on white, and cropped to the middle square."""
    from PIL import Image, ImageOps

    try:
        with Image.open(source) if isinstance(source, Path) else Image.fromarray(source) as opened:
            opened.draft(None, (4 * size, 4 * size))  # JPEG decodes much faster at a reduced scale.
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit greys rather than scale them.
            image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (size, size))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {source}: {error}") from error
    return np.asarray(image).reshape(size, size, channels)
