"""Compiles one CUDA source with nvcc."""

load("@rules_cc//cc:defs.bzl", "CcInfo")
load(":flags.bzl", "FlagInfo")

def _gencode(arch):
    kind, _, number = arch.partition("_")
    if kind not in ["sm", "compute"] or not number.rstrip("af").isdigit():
        fail("--cuda_archs takes names such as sm_90 (machine code) or compute_90 (PTX), not '%s'" % arch)
    return "-gencode=arch=compute_%s,code=%s" % (number, arch)

def _cuda_object_impl(ctx):
    archs = ctx.attr._archs[FlagInfo].value
    if not archs:
        fail("--cuda_archs is empty")
    output = ctx.actions.declare_file(ctx.label.name + ".pic.o")
    ctx.actions.run(
        executable = ctx.file._nvcc,
        arguments = [_gencode(arch) for arch in archs] + [
            "-std=c++20",
            "-O3",
            # Without fused multiply-adds a GPU rounds each element as the CPU and the emulator do.
            "--fmad=false",
            "--Werror=all-warnings",
            "-Xcompiler=-fPIC,-Wall,-Wextra",
            "-I" + (ctx.label.workspace_root or "."),
            "-c",
            ctx.file.src.path,
            "-o",
            output.path,
        ],
        inputs = depset([ctx.file.src], transitive = [dep[CcInfo].compilation_context.headers for dep in ctx.attr.deps]),
        outputs = [output],
        mnemonic = "Nvcc",
        progress_message = "Compiling %{input} with nvcc",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([output]))]

cuda_object = rule(
    implementation = _cuda_object_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "src": attr.label(allow_single_file = [".cu"]),
        "_archs": attr.label(default = "//:cuda_archs"),
        "_nvcc": attr.label(default = "@ampguard_cuda//:nvcc", allow_single_file = True),
    },
)
