"""The targets of one folder of lib/. docs/development/architecture.md says what each folder holds."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools/build:rules.bzl", "digested_sources", "if_cuda", "torch_library", "torch_test")

# A folder may use only those on later lines. The sandbox hides the headers of any folder that it does not name.
LAYERS = [
    ["train"],
    ["state", "validation", "diagnose", "distributed"],
    ["amp"],
    ["optim", "engines"],
    ["weights"],
    ["ranks", "averaging"],
    ["data", "step", "parallel", "script"],
    ["buffers", "checkpoint"],
    ["base"],
]

FOLDERS = [folder for layer in LAYERS for folder in layer]

_DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}

def headers(name, hdrs, **kwargs):
    """Puts `hdrs`, which are under lib/, at <ampguard/...>."""
    cc_library(name = name, hdrs = hdrs, include_prefix = "ampguard", strip_include_prefix = "/lib", **kwargs)

def concept(name, uses = [], deps = [], local_defines = [], **kwargs):
    """The folder's library, and a test for each of its *_test.cc.

    Args:
      name: the folder's.
      uses: other folders.
      deps: what it needs from outside lib/.
      local_defines: as in cc_library.
      **kwargs: for the library.
    """
    for folder in uses:
        if _DEPTH[folder] <= _DEPTH[name]:
            fail("lib/%s may not use lib/%s: arrows point only down the LAYERS of lib/concept.bzl" % (name, folder))
    headers(name = "headers", hdrs = native.glob(["**/*.h"]))
    torch_library(
        name = name,
        srcs = native.glob(["**/*.cc"], exclude = ["*_test.cc"]),
        local_defines = local_defines + if_cuda(["AMPGUARD_WITH_CUDA"]),
        unity = True,
        visibility = [Label("//lib:__subpackages__")],
        deps = [":headers"] + [Label("//lib/" + folder) for folder in uses] + deps,
        **kwargs
    )
    for source in native.glob(["*_test.cc"], allow_empty = True):
        torch_test(
            name = source.removesuffix(".cc"),
            srcs = [source],
            env_inherit = ["AMPGUARD_FAULT_RUNS", "AMPGUARD_REFERENCE_DIR"],
            visibility = [Label("//lib:__pkg__")],
            deps = [Label("//lib/testing:main")],
        )
    native.filegroup(name = "public_headers", srcs = native.glob(["*.h"], allow_empty = True), visibility = [Label("//tools/tests:__pkg__")])
    digested_sources(name = "sources")
