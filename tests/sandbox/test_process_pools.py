"""`multiprocessing` works in a sandbox, though the shared memory of other programs stays closed."""

import multiprocessing.shared_memory

import pytest

from tests.support.kernel import needs_landlock

POOL = """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing.shared_memory import SharedMemory

    def square(n):
        return n * n

    def count(counter, name):
        for _ in range(500):
            with counter.get_lock():
                counter.value += 1
        block = SharedMemory(name)
        block.buf[:2] = b"hi"

    def t(method):
        context = multiprocessing.get_context(method)
        with ProcessPoolExecutor(2, context) as pool:
            squares = list(pool.map(square, range(4)))
        counter, block = context.Value("i", 0), SharedMemory(create=True, size=2)
        counting = [context.Process(target=count, args=[counter, block.name]) for _ in range(2)]
        for each in counting:
            each.start()
        for each in counting:
            each.join()
        block.unlink()
        return squares, counter.value, bytes(block.buf[:2]).decode()
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pools_locks_and_shared_memory_work(python_tool, method):
    assert python_tool(POOL).data(method=method) == [[0, 1, 4, 9], 1000, "hi"]


def test_numpy_works_in_a_pool(python_tool):
    box = python_tool("""
        from concurrent.futures import ProcessPoolExecutor
        import numpy
        def total(row):
            return float(row.sum())
        def t():
            with ProcessPoolExecutor(2) as pool:
                return list(pool.map(total, numpy.arange(6).reshape(2, 3)))
    """)
    assert box.data() == [3, 12]


@needs_landlock()
def test_shared_memory_is_each_sandboxs_own(python_tool):
    source = """
        from multiprocessing.shared_memory import SharedMemory
        def t(code):
            return bool(eval(code))
    """
    one, other = python_tool(source), python_tool(source)
    assert one.data(code="SharedMemory('prices', create=True, size=8)")
    assert one.data(code="SharedMemory('prices')")
    assert "FileNotFoundError" in other.run(code="SharedMemory('prices')").error.message
    outside = multiprocessing.shared_memory.SharedMemory(create=True, size=8)
    try:
        assert "PermissionError" in one.run(code=f"open('/dev/shm/{outside.name}')").error.message
    finally:
        outside.close()
        outside.unlink()
