"""Declares the targets of one folder of lib/. docs/development/architecture.md says what each folder holds."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/build:rules.bzl", "digested_sources", "if_cuda", "torch_library", "torch_test")

# A folder depends on those on later lines, and the sandbox hides the headers of all others from it.
LAYERS = [
    ["train"],
    ["checkpoint", "diagnose"],
    ["amp", "nn"],
    ["optim"],
    ["io"],
    ["distributed"],
    ["core"],
]

FOLDERS = [folder for layer in LAYERS for folder in layer]

_DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}

def headers(name, hdrs, **kwargs):
    """Puts `hdrs`, which are under lib/, at <ampguard/...>."""
    cc_library(name = name, hdrs = hdrs, include_prefix = "ampguard", strip_include_prefix = "/lib", **kwargs)

def library_folder(name, deps = [], local_defines = [], **kwargs):
    """Declares the folder's library, and a test for each of its *_test.cc.

    Args:
      name: the folder's name. One that is not in LAYERS gets only its `deps`.
      deps: what it needs besides the layers below it.
      local_defines: as in cc_library.
      **kwargs: further arguments for the library.
    """
    below = [folder for folder in FOLDERS if _DEPTH[folder] > _DEPTH.get(name, len(LAYERS))]
    headers(name = "headers", hdrs = native.glob(["**/*.h"]))
    torch_library(
        name = name,
        srcs = native.glob(["**/*.cc"], exclude = ["*_test.cc"]),
        local_defines = local_defines + if_cuda(["AMPGUARD_WITH_CUDA"]),
        unity = True,
        visibility = [Label("//lib:__subpackages__")],
        deps = [":headers"] + [Label("//lib/" + folder) for folder in below] + deps,
        **kwargs
    )
    for source in native.glob(["*_test.cc"], allow_empty = True):
        torch_test(
            name = source.removesuffix(".cc"),
            srcs = [source],
            env_inherit = ["AMPGUARD_FAULT_RUNS", "AMPGUARD_REFERENCE_DIR"],
            deps = [Label("//lib/testing:main")],
        )
    native.filegroup(name = "public_headers", srcs = native.glob(["*.h"], allow_empty = True), visibility = [Label("//tools/tests:__pkg__")])
    digested_sources(name = "sources")
