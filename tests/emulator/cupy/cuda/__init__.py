from cupy.cuda import cublas, cusparse, device, driver, nvrtc, runtime  # noqa: F401
from cupy.cuda.device import Device, get_cublas_handle  # noqa: F401
from cupy.cuda.memory import (  # noqa: F401
    Memory,
    MemoryPointer,
    MemoryPool,
    UnownedMemory,
    alloc,
    malloc_managed,
    set_allocator,
    using_allocator,
)
from cupy.cuda.pinned_memory import (  # noqa: F401
    PinnedMemory,
    PinnedMemoryPointer,
    PinnedMemoryPool,
)
from cupy.cuda.stream import Event, Stream, get_current_stream  # noqa: F401
