"""The bridge: a backend in ExecuTorch's own runtime that hands each delegate to Python.

It is a few lines of C++, compiled on first use against the headers in ExecuTorch's wheel.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

_SOURCE = """
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <vector>

#if defined(__linux__) && !defined(__GLIBCXX__)
#error "ExecuTorch's runtime is built with libstdc++, and this compiler uses another standard library"
#endif

using namespace executorch::runtime;

struct Argument {
  EValue* value;
  const char* kind;
  double number;
  int64_t integer;
  int dtype, rank;
  const int32_t* sizes;
  const uint8_t* dim_order;
  void* data;
};
using Load = void* (*)(const void*, size_t, const CompileSpec*, size_t, const NamedDataMap*);
using Execute = bool (*)(void*, const Argument*, size_t);

static Argument describe(EValue* value) {
  if (value->isTensor()) {
    auto& tensor = value->toTensor();
    return {value, "tensor", 0, 0, int(tensor.scalar_type()), int(tensor.dim()),
            tensor.sizes().data(), tensor.dim_order().data(), tensor.mutable_data_ptr()};
  }
  if (value->isDouble()) return {value, "float", value->toDouble()};
  if (value->isInt()) return {value, "int", 0, value->toInt()};
  if (value->isBool()) return {value, "bool", 0, value->toBool()};
  return {value, value->isNone() ? "none" : "other"};
}

struct Bridge final : BackendInterface {
  Load load;
  Execute call;
  Bridge(Load load, Execute call) : load(load), call(call) {}
  bool is_available() const override { return true; }

  Result<DelegateHandle*> init(
      BackendInitContext& context, FreeableBuffer* bytes, ArrayRef<CompileSpec> specs) const override {
    void* handle = load(bytes->data(), bytes->size(), specs.data(), specs.size(), context.get_named_data_map());
    if (!handle) return Error::InvalidProgram;
    return handle;
  }

  Error execute(BackendExecutionContext&, DelegateHandle* handle, Span<EValue*> values) const override {
    std::vector<Argument> arguments;
    for (EValue* value : values) arguments.push_back(describe(value));
    return call(handle, arguments.data(), arguments.size()) ? Error::Ok : Error::InvalidProgram;
  }
};

extern "C" void bridge_register(const char* name, Load load, Execute execute) {
  (void)register_backend({strdup(name), new Bridge(load, execute)});
}

extern "C" bool bridge_resize(Argument* argument, const int32_t* sizes, size_t rank) {
  return resize_tensor(argument->value->toTensor(), ArrayRef<int32_t>(sizes, rank)) == Error::Ok;
}

extern "C" bool bridge_read(const NamedDataMap* map, const char* key, void (*take)(const void*, size_t)) {
  if (!map) return false;
  auto found = map->get_data(key);
  if (found.ok()) take(found->data(), found->size());
  return found.ok();
}
"""


class NoBridge(Exception):
    """The bridge cannot be had on this machine. The message is a clause that says why, and then what to do."""


def find_compiler() -> list[str]:
    """Return the command of the C++ compiler, or an empty list if there is none."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]
    return next((command for command in candidates if shutil.which(command[0])), [])


@functools.cache
def load_bridge() -> ctypes.CDLL:
    """Load the bridge's library, and build it first if the cache lacks it."""
    import executorch.runtime

    package = Path(executorch.runtime.__file__).parent.parent
    runtime = package / "lib" / "libexecutorch.so"
    if not runtime.exists():
        raise NoBridge("this build of ExecuTorch has no lib/libexecutorch.so. To fix: install its wheel")
    built = runtime.stat()
    key = hashlib.sha256(f"{_SOURCE} {runtime} {built.st_size} {built.st_mtime_ns}".encode()).hexdigest()[:20]
    cache = _private_cache()
    if cache:
        with contextlib.suppress(OSError):  # it is absent or damaged
            return ctypes.CDLL(str(cache / f"bridge-{key}.so"))
    # Each process builds in a folder of its own and then renames, so that none can load half a file.
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        library = Path(folder, "bridge.so")
        _compile(package, library)
        if cache:
            library = library.replace(cache / f"bridge-{key}.so")
        return ctypes.CDLL(str(library))


def _private_cache() -> Path | None:
    """Return the cache folder, unless someone else could put a library there."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "etsuite").absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    status = folder.stat()
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if is_private and os.access(folder, os.W_OK) else None


def _compile(package: Path, library: Path) -> None:
    compiler = find_compiler()
    if not compiler:
        raise NoBridge("there is no C++ compiler. To fix: install g++")
    include = package / "include"
    options = ["-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
    options += [f"-I{include}", f"-I{include}/executorch/runtime/core/portable_type/c10", f"-L{package}/lib"]
    command = [*compiler, *options, "-x", "c++", "-", "-lexecutorch", "-o", str(library)]
    done = subprocess.run(command, input=_SOURCE, capture_output=True, text=True, errors="replace")
    if done.returncode:
        complaint = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
        raise NoBridge(f"{compiler[0]} cannot build the bridge. To fix: name g++ in CXX. It said: {complaint}")
