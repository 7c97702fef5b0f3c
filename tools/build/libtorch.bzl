"""Finds LibTorch: the folder that LIBTORCH_ROOT names, or else the pinned one."""

load(":prefix.bzl", "header_library", "install", "quoted", "search_flags", "write_build_file")

_OLDEST = (2, 10)
_NEWEST = (2, 16)
_API = "include/torch/csrc/api/include"

def _user_root(ctx, text):
    if not text.startswith("/"):
        fail("LIBTORCH_ROOT must be an absolute path, not '%s'" % text)

    # The folder above an unpacked archive or a wheel is an easy slip, and not ambiguous.
    for candidate in [text, text + "/libtorch", text + "/torch"]:
        root = ctx.path(candidate)
        if root.get_child("lib/libtorch_cpu.so").exists and root.get_child(_API, "torch/version.h").exists:
            return root
    fail(("LIBTORCH_ROOT is '%s', which does not hold both lib/libtorch_cpu.so and %s. Name an unpacked " +
          "LibTorch archive, a conda prefix, or a wheel's site-packages/torch") % (text, _API))

def _check_version(ctx, root):
    numbers = {}
    for header in [_API + "/torch/version.h", "include/torch/headeronly/version.h"]:
        if root.get_child(header).exists:
            for line in ctx.read(root.get_child(header), watch = "yes").splitlines():
                words = line.split(" ")
                if len(words) == 3 and words[0] == "#define" and words[2].isdigit():
                    numbers[words[1]] = int(words[2])
    version = (numbers.get("TORCH_VERSION_MAJOR", 0), numbers.get("TORCH_VERSION_MINOR", 0))
    found = "%s holds LibTorch %d.%d" % ((root,) + version)
    if version < _OLDEST:
        fail("%s; ampguard needs %d.%d or later" % ((found,) + _OLDEST))
    if version > _NEWEST:
        # buildifier: disable=print
        print("WARNING: %s; ampguard has been tested up to %d.%d" % ((found,) + _NEWEST))

def _cuda_link_flags(root):
    if not root.get_child("lib/libtorch_cuda.so").exists:
        fail("--config=cuda needs a CUDA build of LibTorch, and %s has no lib/libtorch_cuda.so" % root)

    # Nothing calls into libtorch_cuda by name: loading it is what registers the CUDA operators.
    flags = ["-Wl,--push-state,--no-as-needed", "-ltorch_cuda", "-lc10_cuda"]
    for folder in [root.get_child("lib"), root.dirname.get_child("nvidia/cudnn/lib")]:
        if folder.get_child("libcudnn.so.9").exists:
            flags += [quoted("%s/libcudnn.so.9" % folder), quoted("-Wl,-rpath,%s" % folder)]
            break
    return flags + ["-Wl,--pop-state"]

def _nccl_library(ctx, root):
    """The NCCL that this LibTorch loads too: in its conda prefix, beside its wheel, or else the system's."""
    for folder in [root, root.dirname.get_child("nvidia/nccl")]:
        if folder.get_child("include/nccl.h").exists and folder.get_child("lib/libnccl.so.2").exists:
            ctx.symlink(folder.get_child("include/nccl.h"), "nccl/nccl.h")
            flags = search_flags(folder.get_child("lib")) + ["-l:libnccl.so.2"]
            return header_library("nccl", ["nccl/nccl.h"], includes = ["nccl"], linkopts = flags)
    return header_library("nccl", [], includes = [], linkopts = ["-lnccl"])

def _libtorch_impl(ctx):
    chosen = ctx.getenv("LIBTORCH_ROOT", "")
    root = _user_root(ctx, chosen) if chosen else install(ctx, "libtorch-cuda" if ctx.attr.cuda else "libtorch-cpu")
    _check_version(ctx, root)

    # Only these folders are linked, because a conda prefix holds the headers of everything else that is installed in it too.
    for folder in ["ATen", "c10", "caffe2", "fmt", "torch"]:
        if root.get_child("include", folder).exists:
            ctx.symlink(root.get_child("include", folder), "include/" + folder)

    cuda_flags = _cuda_link_flags(root) if ctx.attr.cuda else []
    write_build_file(ctx, header_library(
        "libtorch",
        ["include/**/*.h"],
        includes = ["include", _API],
        linkopts = search_flags(root.get_child("lib")) + cuda_flags + ["-ltorch_cpu", "-lc10", "-pthread"],
        deps = ["@ampguard_cuda//:runtime"] if ctx.attr.cuda else [],
    ), _nccl_library(ctx, root) if ctx.attr.cuda else "")

libtorch_repository = repository_rule(implementation = _libtorch_impl, attrs = {"cuda": attr.bool()})
