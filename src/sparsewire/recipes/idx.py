"""The IDX format of MNIST and its relatives."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Read an IDX file, plain or `.gz`, as a writable array in this machine's byte order."""
    path = Path(path)
    data = path.read_bytes()
    try:
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
        zeros, code, rank = struct.unpack_from(">HBB", data)
        if zeros or code not in _TYPES:
            raise ValueError("it does not start with an IDX header")
        shape = struct.unpack_from(f">{rank}I", data, 4)
        dtype, body = np.dtype(_TYPES[code]), memoryview(data)[4 + 4 * rank :]
        if len(body) != (size := math.prod(shape) * dtype.itemsize):
            raise ValueError(f"its header promises {size} bytes of data and it holds {len(body)}")
    except (ValueError, struct.error, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {path} as an IDX file: {error}") from error
    return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="))
