"""The machine, the packages and the modules that a run used."""

import hashlib
import inspect
import platform
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


def environment(device: torch.device, processes: int, targets: Iterable[str] = ()) -> dict[str, Any]:
    """What can change a result's last bits. It holds no host or time, so it may go into results/."""
    on_gpu = device.type == "cuda"
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "processes": processes,
        "device": device.type,
        "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
        "packages": _packages_in_use(targets),
    }


def installed_packages() -> dict[str, str]:
    # From the folders' names, which is many times quicker than importlib.metadata.
    found = (path.stem for entry in reversed(sys.path) for path in Path(entry).glob("*-*.dist-info"))
    return dict(sorted(dict(stem.lower().split("-")[:2] for stem in found).items()))


def local_modules() -> dict[str, Path]:
    """The imported modules that are neither Python's, an installed package's, nor expcore's."""
    roots = [*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()]
    roots.remove(sysconfig.get_path("data"))  # the bare prefix, which can be /usr or the project itself
    shared = tuple({str(Path(root)) for root in roots} | {str(Path(root).resolve()) for root in roots})
    modules = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or file.startswith(shared) or "site-packages" in file:
            continue
        # torch writes modules of its own into temporary folders.
        if (
            name.partition(".")[0] not in ("expcore", "torch", "_remote_module_non_scriptable")
            and Path(file).is_file()
        ):
            modules[name] = Path(file).resolve()
    return modules


def module_digests() -> dict[str, str]:
    return {name: source_digest(path) for name, path in sorted(local_modules().items())}


def source_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _packages_in_use(targets: Iterable[str]) -> dict[str, str]:
    """Those that the user's code or config names. What they import in turn can vary with `runtime`."""
    names = {"expcore", "numpy", "torch", *(target.partition(".")[0] for target in targets)}
    local = local_modules()
    for module in local.keys() - {"__main__", "__mp_main__"}:
        for value in list(vars(sys.modules[module]).values()):
            if inspect.ismodule(value):
                names.add(value.__name__.partition(".")[0])
            elif inspect.isclass(value) or inspect.isfunction(value):
                names.add(str(value.__module__).partition(".")[0])
    names -= {*local, *sys.stdlib_module_names}
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(names)}
    return {name: str(version) for name, version in versions.items() if version is not None}


def _cpu() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
