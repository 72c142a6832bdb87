"""Sources that NumPy converts, and destinations that have gaps between their fields."""

import numpy as np
import pytest

import streamcopy as sc
from streamcopy.testing import capture
from support.basics import drain, random_bytes
from support.memory import DLPackOnly, Foreign


@pytest.fixture
def pd():
    return pytest.importorskip("pandas", reason="needs pandas")


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow", reason="needs pyarrow")


def round_trip(source):
    return sc.to_host(sc.to_device(source)).tolist()


@pytest.mark.parametrize("source", [[1.5, 2.5], [[1, 2], [3, 4]], [True], [], 7])
def test_python_numbers_are_sources(source):
    assert round_trip(source) == source


def test_a_graph_holds_a_converted_source(stream):
    with capture(stream) as graph:
        device = sc.to_device([7.0] * 64, stream)
    reusers = [np.zeros(64) for _ in range(8)]
    graph.launch()
    assert (sc.to_host(device).tolist(), reusers[0][0]) == ([7] * 64, 0)


def test_pandas_objects_are_sources_and_indices(pd):
    table = pd.DataFrame({"a": [1.5, 2.5], "b": pd.array([1, 0], "Int64")})
    assert (round_trip(table["a"]), round_trip(table["b"])) == ([1.5, 2.5], [1, 0])
    assert round_trip(table[["a"]]) == [[1.5], [2.5]]
    assert np.isnan(round_trip(pd.Series([np.nan])))
    rows = np.zeros(2)
    sc.copy_rows(rows, sc.to_device(table["a"]), src_index=table["b"])
    assert rows.tolist() == [2.5, 1.5]


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "boolean", "category", object])
def test_missing_values_in_pandas_are_named(dtype, pd):
    column = pd.Series([1, None], dtype=dtype)
    for source in (column, column.to_frame()):
        with pytest.raises(ValueError, match="src has missing values"):
            sc.to_device(source)


def test_arrow_columns_are_sources_unless_they_have_nulls(pa):
    assert round_trip(pa.chunked_array([[1], [2]])) == [1, 2]
    assert round_trip(pa.array([True, False])) == [True, False]
    for source in (pa.array([1, None]), pa.chunked_array([[1.0, None]])):
        with pytest.raises(ValueError, match="src has missing values"):
            sc.to_device(source)


def test_a_buffer_like_cuda_cores_is_plain_bytes(stream):
    like_core = type("Buffer", (DLPackOnly,), {"__module__": "cuda.core._memory._buffer"})
    buffer, result = like_core(sc.device_empty(8, "i1", stream)), np.zeros(2, "f4")
    sc.copy(buffer, np.array([1.5, 2.5], "f4"), stream)
    sc.copy(result, buffer, stream)
    assert result.tolist() == [1.5, 2.5]


RECORD = np.dtype([("x", "i4"), ("y", "i4"), ("z", "i4")])
WRITES = {
    "copy": sc.copy,
    "copy_batch": lambda dst, src, stream: sc.copy_batch([dst], [src], stream),
    "copy_rows": sc.copy_rows,
    "copy_rows by a device index": lambda dst, src, stream: sc.copy_rows(
        dst, src, stream, src_index=sc.to_device(np.arange(50), stream)
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("kind", ["pageable", "pinned"])
@pytest.mark.parametrize("shape", [(50,), (50, 3)])
def test_only_the_fields_of_a_record_are_written(shape, kind, write, stream):
    nbytes = np.prod(shape) * RECORD.itemsize
    memory = bytearray(nbytes) if kind == "pageable" else memoryview(sc.pinned_empty(nbytes))
    records = np.frombuffer(memory, RECORD).reshape(shape)
    records[...] = (1, 2, 3)
    source = random_bytes(nbytes).view(RECORD).reshape(shape)[["x", "z"]]
    write(records[["x", "z"]], sc.to_device(source, stream), stream)
    drain(stream)
    assert records[["x", "z"]].tolist() == source.tolist()
    assert (records["y"] == 2).all()


@pytest.mark.parametrize("step", [1, 2, -1])
def test_plain_bytes_fill_the_fields_of_a_strided_record_view(step, stream):
    records = np.ones(8, [("x", "u1"), ("y", "u1"), ("z", "u1", 2)])
    source = np.arange(16 * abs(step), dtype="u1")[::step]
    sc.copy(records[::2][["x", "z"]], source, stream)
    expected = np.ones((8, 4), "u1")
    expected[::2, [0, 2, 3]] = source.reshape(4, 4)[:, [0, 2, 3]]
    assert records.tobytes() == expected.tobytes()


def test_the_gaps_in_nested_records_on_the_device_are_left_alone(stream):
    inner = np.dtype({"names": ["a"], "formats": ["u1"], "offsets": [1], "itemsize": 2})
    device = sc.to_device(bytes(8), stream)
    theirs = Foreign(device.ptr, (2,), "|V4", owner=device)
    theirs.dtype = np.dtype([("pair", inner, 2)])
    sc.copy(theirs, b"\7" * 8, stream)
    assert sc.to_host(device).tolist() == [0, 7] * 4


def test_twenty_million_records_with_gaps_are_no_more_than_one_call_takes(stream):
    dtype = np.dtype({"names": ["a", "b"], "formats": ["u1", "u1"], "offsets": [0, 2]})
    source = sc.device_empty(20_000_000, dtype, stream)
    assert sc.explain(np.empty(source.shape, dtype), source, stream).staged
