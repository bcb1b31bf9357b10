from io import BytesIO

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, RecordDict

from strategies.replies import BadReplyError, read_arrays, to_arrays, to_record

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("array", [MATRIX, MATRIX.T, np.array(7), np.zeros((0, 2)), MATRIX > 2])
def test_an_array_comes_back_as_it_was(array):
    ours, flowers = to_record({"w": array}), ArrayRecord({"w": Array(array)})
    for found in to_arrays(ours)["w"], to_arrays(flowers)["w"], ours["w"].numpy():
        np.testing.assert_array_equal(found, array, strict=True)
        assert found.flags.writeable


def pickled():
    file = BytesIO()
    np.save(file, MATRIX.astype(object))
    return file.getvalue()


@pytest.mark.parametrize(
    "data", [Array(MATRIX).data[:-4], Array(MATRIX).data[:20], b"", pickled()], ids=range(4)
)
def test_torn_or_pickled_bytes_are_refused(data):
    record = ArrayRecord({"w": Array("float32", (2, 3), "numpy.ndarray", data)})
    with pytest.raises(BadReplyError, match="cannot be read"):
        read_arrays(RecordDict({"arrays": record}), "arrays", {"w": MATRIX})
