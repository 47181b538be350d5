"""Weights that are held in memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from convert.tensors.weights import Overlay


def test_workers_that_read_one_tensor_at_once_share_one_copy_of_it():
    values, copies, second_copy = np.arange(8, dtype=np.float32), [], threading.Event()

    class OnDevice:
        shape, dtype = values.shape, values.dtype

        def __array__(self, dtype=None, copy=None):
            copies.append(threading.current_thread())
            if len(copies) > 1:
                second_copy.set()
            second_copy.wait(0.2)  # so that the other workers arrive meanwhile
            return values.copy()

    weights = Overlay({"weight": OnDevice()})
    with ThreadPoolExecutor(4) as pool:
        pieces = list(pool.map(lambda at: weights.read("weight", (slice(at, at + 2),)), range(0, 8, 2)))
    np.testing.assert_array_equal(np.concatenate(pieces), values)
    assert len(copies) == 1
