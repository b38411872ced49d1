from types import ModuleType

torch_version: str

def run_command(arguments: list[bytes], host: ModuleType, /) -> int: ...
