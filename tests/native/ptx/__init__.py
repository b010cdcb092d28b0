"""Runs nvcc's own output on the host.

Each kernel's PTX is translated to C++, a statement an instruction, and nvcc's host code is linked
against a stand-in for the CUDA runtime. That covers the launch code, the device branches and nvcc's
optimiser. It does not cover ptxas, the driver, or a race in global memory that no order of whole
threads shows.

    parse.py                              PTX text to functions, variables and instructions
    scope.py                              names and operands to C++ expressions
    integers.py, floats.py, movement.py   what each instruction means
    emit.py                               a module to a C++ file
    machine.h                             what that file calls
    arithmetic.cpp, memory.cpp            the longer operations, and the checks of every access
    threads.cpp, fibre.h                  blocks, barriers and warps
    runtime.cpp                           the CUDA runtime's functions, and their settings
    build.py                              a folder of .cu files, or PTX, to a shared library
    device.py                             that library through ctypes
    driver.py                             the CUDA driver's bindings, for NVRTC's PTX
"""
