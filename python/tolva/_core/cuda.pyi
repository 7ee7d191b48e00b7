class DeviceInfo:
    index: int
    name: str
    arch: int
    multiprocessors: int
    memory_bytes: int

class Library:
    name: str
    path: str
    problem: str

class Status:
    devices: list[DeviceInfo]
    problem: str
    driver_version: int
    libraries: list[Library]
    cache_folder: str

def search_only_through_locator() -> None: ...
def compile_count() -> int: ...
def status() -> Status: ...
