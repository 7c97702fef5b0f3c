"""The macros that BUILD files use."""

COPTS = ["-std=c++20"]

# Optimised in every mode, or the emulator would crawl. No fused multiply-adds, so that all back ends round alike.
KERNEL_COPTS = COPTS + ["-O2", "-ffp-contract=off", "-fno-math-errno"]

# LibTorch is built with NDEBUG, and without it some of its headers check fields that the library never sets.
TORCH_COPTS = COPTS + ["-DNDEBUG"]

_DIGESTED_EXTENSIONS = ["cc", "cpp", "cxx", "c", "h", "hpp", "cu", "cuh", "inc", "bzl", "cmake", "json", "yml"]

def if_cuda(then, otherwise = []):
    return select({Label("//tools/build:with_cuda"): then, "//conditions:default": otherwise})

def only_without_cuda():
    """For target_compatible_with."""
    return if_cuda([Label("@platforms//:incompatible")])

def torch_library(name, deps = [], testonly = False, **kwargs):
    """A cc_library that includes LibTorch, and so takes a precompiled header. That of the tests also holds JSON."""
    precompiled = Label("//tools/build:test_headers" if testonly else "//tools/build:libtorch_headers")
    native.cc_library(
        name = name,
        additional_compiler_inputs = [precompiled],
        copts = TORCH_COPTS + ["$(USE_PRECOMPILED_HEADER)"],
        linkstatic = True,
        testonly = testonly,
        toolchains = [precompiled],
        deps = deps + [Label("//tools/build:libtorch")] + ([Label("@ampguard_libraries//:json")] if testonly else []),
        **kwargs
    )

def _main_library(name, srcs, deps, testonly, target_compatible_with = []):
    # Only a cc_library can take the precompiled header as an input.
    torch_library(
        name = name + ".main",
        srcs = srcs,
        deps = deps,
        alwayslink = True,
        target_compatible_with = target_compatible_with,
        testonly = testonly,
        visibility = ["//visibility:private"],
    )
    return [name + ".main"]

def torch_test(name, srcs, deps, target_compatible_with = [], **kwargs):
    """A cc_test that includes LibTorch. A filter that matches nothing fails it."""
    native.cc_test(
        name = name,
        args = ["--gtest_fail_if_no_test_selected"],
        env = {
            # Tests run side by side, and a thread that spins takes another's core.
            "OMP_WAIT_POLICY": "passive",
            # MPICH loads UCX, which otherwise spends 0.4 s of each start on hooks that only network cards need.
            "UCX_MEM_EVENTS": "no",
        },
        deps = _main_library(name, srcs, deps, testonly = True, target_compatible_with = target_compatible_with),
        **kwargs
    )

def torch_binary(name, srcs, deps, testonly = False, **kwargs):
    """A cc_binary that includes LibTorch."""
    native.cc_binary(name = name, deps = _main_library(name, srcs, deps, testonly), testonly = testonly, **kwargs)

def digested_sources(name, more = []):
    """This package's part of the source digest: the files that tools/build/source_digest finds in it."""
    native.filegroup(
        name = name,
        srcs = more + native.glob(
            ["BUILD"] + ["**/*." + extension for extension in _DIGESTED_EXTENSIONS],
        ),
        visibility = [Label("//lib:__pkg__"), Label("//tools:__subpackages__")],
    )
