"""The macros that BUILD files use."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

# A target's flags follow those of the command line, so this undoes a project's -ffast-math. kernels/ieee.h says why.
COPTS = ["-std=c++20", "-fno-fast-math"]

# The kernels are optimised in every mode, or the emulator would crawl. They have no fused multiply-adds, so that all back
# ends round alike.
KERNEL_COPTS = COPTS + ["-O2", "-ffp-contract=off", "-fno-math-errno"]

# LibTorch is built with NDEBUG, and without it some of its headers check fields that the library never sets.
TORCH_COPTS = COPTS + ["-DNDEBUG"]

_DIGESTED_EXTENSIONS = ["cc", "cpp", "cxx", "c", "h", "hpp", "cu", "cuh", "inc", "bzl", "cmake", "json", "yml"]

def if_cuda(then, otherwise = []):
    return select({Label("//tools/build:with_cuda"): then, "//conditions:default": otherwise})

def only_without_cuda():
    """For target_compatible_with."""
    return if_cuda([Label("@platforms//:incompatible")])

def _if_gcc(then, otherwise = []):
    return select({Label("//tools/build:with_gcc"): then, "//conditions:default": otherwise})

def _if_unity(then, otherwise = []):
    return select({Label("//tools/build:with_gcc"): then, Label("//tools/build:with_unity"): then, "//conditions:default": otherwise})

def torch_library(name, srcs, deps = [], testonly = False, unity = False, **kwargs):
    """A cc_library that includes LibTorch, and so takes a precompiled header. That of the tests also holds JSON.

    Args:
      name: as in cc_library.
      srcs: as in cc_library.
      deps: what it needs besides LibTorch.
      testonly: as in cc_library.
      unity: whether `srcs` can be compiled as one file. They are wherever ampguard is a dependency, which nobody edits,
        under --//:unity, and by GCC, which spends about ten seconds of each file on LibTorch's templates even with that header.
        With "always", they are in every build.
      **kwargs: for cc_library.
    """
    precompiled = Label("//tools/build:test_headers" if testonly else "//tools/build:libtorch_headers")
    inputs = [precompiled]
    if unity:
        # The paths begin at ampguard's root, since a dependency's compiler does not search the root of the whole build.
        paths = ["%s/%s" % (native.package_name(), source) for source in srcs]
        native.genrule(
            name = name + ".unity",
            outs = [name + ".unity.cc"],
            cmd = ("printf '#include \"%s\"\\n' " + " ".join(paths) if paths else "") + " >$@",
            visibility = ["//visibility:private"],
        )
        always = unity == "always" or native.repo_name()
        inputs += srcs if always else _if_unity(srcs)
        srcs = [name + ".unity.cc"] if always else _if_unity([name + ".unity.cc"], srcs)
    cc_library(
        name = name,
        srcs = srcs,
        additional_compiler_inputs = inputs,
        # With its default heap of 128 MB, GCC spends much of its time on collecting garbage among those templates.
        copts = TORCH_COPTS + ["$(USE_PRECOMPILED_HEADER)"] + _if_gcc(["--param=ggc-min-heapsize=1048576"]),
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
    cc_test(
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
    cc_binary(name = name, deps = _main_library(name, srcs, deps, testonly), testonly = testonly, **kwargs)

def digested_sources(name, more = [], exclude = []):
    """This package's part of the source digest: the files that tools/build/source_digest finds in it."""
    native.filegroup(
        name = name,
        srcs = more + native.glob(
            ["BUILD"] + ["**/*." + extension for extension in _DIGESTED_EXTENSIONS],
            exclude = exclude,
            allow_empty = True,
        ),
        visibility = [Label("//lib:__pkg__"), Label("//tools:__subpackages__")],
    )
