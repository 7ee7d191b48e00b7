"""Finding the CUDA libraries, and saying what was found."""

from tolva._core import cuda

_TITLES = {
    "cuda": "Driver",
    "nvrtc": "NVRTC",
    "cublas": "cuBLAS",
    "cusolver": "cuSOLVER",
    "headers": "CUDA headers (for tolva.compat.auto_cuda only)",
}


def locate(library: str) -> str:
    """The path of a library, or the folder of the "headers", or "". The core calls this on first need."""
    if library == "cuda":
        return ""  # The driver belongs to the system.
    from cuda import pathfinder

    try:
        if library == "headers":
            return pathfinder.find_nvidia_header_directory("cudart") or ""
        return pathfinder.load_nvidia_dynamic_lib(library).abs_path or ""
    except (RuntimeError, OSError):
        return ""


def describe() -> list[str]:
    """Lines on the GPUs, and on which libraries were found or why not."""
    status = cuda.status()
    lines = [
        f"GPU {gpu.index}: {gpu.name}; compute capability {gpu.arch // 10}.{gpu.arch % 10}; "
        f"{gpu.multiprocessors} multiprocessors; {gpu.memory_bytes / 2**30:.0f} GiB"
        for gpu in status.devices
    ] or [f"GPU: none, since {status.problem}"]
    for library in status.libraries:
        line = f"{_TITLES[library.name]}: {library.path or library.problem}"
        if library.name == "cuda" and status.driver_version:
            line += f" (for CUDA {status.driver_version // 1000}.{status.driver_version % 1000 // 10})"
        if library.problem != status.problem or library.path:
            lines.append(line)
    return [*lines, f"Kernel cache: {status.cache_folder or 'none, since HOME is not set'}"]
