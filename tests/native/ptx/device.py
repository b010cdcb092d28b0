"""A library from build.py, through ctypes."""

import ctypes


class Device:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        self.library.ptx_add_buffer.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self.library.ptx_launches.restype = ctypes.c_char_p

    def allow(self, *buffers):
        """Makes these pairs of an address and a size the only memory that kernels may touch."""
        self.library.ptx_clear_buffers()
        for address, size in buffers:
            self.library.ptx_add_buffer(address, size)

    def enter(self, name, *arguments):
        """Calls an entry point, and returns its problem or None."""
        function = self.library[name]
        function.restype = ctypes.c_char_p
        problem = function(*arguments)
        return problem and problem.decode()

    def call(self, name, *arrays):
        """Likewise, for one that takes pointers to the arrays and touches nothing else."""
        self.allow(*((array.ctypes.data, array.nbytes) for array in arrays))
        return self.enter(name, *(ctypes.c_void_p(array.ctypes.data) for array in arrays))

    def launches(self):
        return count_launches(self.library.ptx_launches().decode())


def count_launches(report):
    """How often each kernel ran, from the text of `ptx_launches`."""
    return {name: int(count) for name, count in map(str.split, report.splitlines())}
