import ctypes

pointer, size = ctypes.c_void_p, ctypes.c_size_t

# Whoever imports the stand-in has loaded the simulated driver under this name.
library = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    result = getattr(library, name)(*arguments)
    assert result == 0 or name.startswith("sim"), f"{name} gave {result}"


library.cuInit(0)
