"""The .npz files that `graphsdk run --input` reads."""

import io
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, bfloat16

from graphsdk import FileError
from graphsdk.cli.arrays import read_feed


def npy(descr="'<f8'", shape="(2,)", data=bytes(16), version=1, header=None):
    header = (header or f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}").encode()
    return b"\x93NUMPY" + bytes([version, 0]) + struct.pack("<H" if version == 1 else "<I", len(header)) + header + data


def write_npz(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("x.npz", "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_what_numpy_writes_is_read(version):
    values = np.random.default_rng(0).normal(size=(50, 70))
    arrays = [values, np.asfortranarray(values), values.astype(">i4"), values.astype(bfloat16), values > 0]
    for array in [*arrays, values[:0], np.asarray(np.float16(3))]:
        np.lib.format.write_array(member := io.BytesIO(), array, version)
        write_npz({"x.npy": member.getvalue()})
        assert_same_bits([read_feed("x.npz")["x"]], [array])


BAD_MEMBERS = {
    "shape past int64": (npy(shape=f"({2**70},)"), "too large for any array"),
    "shape past the file": (npy(shape="(100000, 1000)"), "more than the 16 bytes"),
    "product that wraps around": (npy(shape=f"({2**32}, {2**32})"), "more than the 16 bytes"),
    "empty and huge": (npy(shape=f"(0, {2**62}, {2**62})"), "x.npy"),
    "negative size": (npy(shape="(-1,)"), "negative"),
    "bool size": (npy(shape="(True,)"), "its shape"),
    "float size": (npy(shape="(2.0,)"), "header"),
    "too many dimensions": (npy(shape=str((1,) * 100)), "dimension"),
    "objects": (npy("'|O'"), "its dtype is object"),
    "fields": (npy("[('a', '<f8')]"), "its dtype is"),
    "fields in two bytes": (npy("[('a', '<i2')]"), "its dtype is"),
    "huge element": (npy("'|V2000000000'"), "its dtype is"),
    "subarray": (npy("('<f8', (100000000,))"), "its dtype is"),
    "text": (npy("'<U1'"), "its dtype is"),
    "complex": (npy("'<c8'"), "its dtype is complex64"),
    "dates": (npy("'<M8[s]'"), "its dtype is datetime64"),
    "empty descr": (npy("()"), "header"),
    "nested descr": (npy("[('a', " * 90 + "'<f8'" + ")]" * 90), "x.npy"),
    "nested header": (npy(header="(" * 5000), "header"),
    "endless expression": (npy(header="-" * 9000 + "1"), "header"),
    "unhashable key": (npy(header="{[]: 1}"), "header"),
    "keys that do not sort": (npy(header="{1: 1, 'a': 1}"), "header"),
    "huge header": (npy(header=" " * 20_000_000, version=2), "header"),
    "unknown version": (npy(version=9), "header"),
    "no array": (b"", "header"),
}


@pytest.mark.parametrize("name", BAD_MEMBERS)
def test_odd_headers_are_refused_before_anything_is_allocated(name):
    member, words = BAD_MEMBERS[name]
    write_npz({"x.npy": member})
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match=words):
            read_feed("x.npz")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("count", "words"), [(2**26, "cut short"), (2**50, "this machine's memory")])
def test_a_zip_directory_that_claims_more_than_there_is(count, words):
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x.npy", npy(shape=f"({count},)"))
        archive.getinfo("x.npy").file_size = 2**60
    with pytest.raises(FileError, match=words):
        read_feed("x.npz")


def test_two_arrays_for_one_input_are_refused():
    write_npz({"x.npy": npy(), "x": npy()})
    with pytest.raises(FileError, match="another member has the same name"):
        read_feed("x.npz")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_damage_to_any_byte_is_refused_or_changes_no_number(compression):
    write_npz({"x.npy": npy(data=struct.pack("<2d", 1.5, -2))}, compression)
    whole, rng = Path("x.npz").read_bytes(), random.Random(0)
    for at in range(len(whole)):
        Path("x.npz").write_bytes(whole[:at] + bytes([whole[at] ^ rng.randrange(1, 256)]) + whole[at + 1 :])
        try:
            arrays = read_feed("x.npz")
        except FileError:
            continue
        assert all(array.tolist() == [1.5, -2] for array in arrays.values())
