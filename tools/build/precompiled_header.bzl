"""Precompiles a header with the flags of the current configuration, for GCC or clang."""

load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")
load("@rules_cc//cc:find_cc_toolchain.bzl", "find_cc_toolchain", "use_cc_toolchain")
load(":flags.bzl", "FlagInfo")

# Bazel rebuilds the header when its inputs change, which makes clang's own check, by paths and times, unnecessary.
_CLANG_WRITE = ["-fpch-instantiate-templates", "-Xclang=-fno-pch-timestamp"]
_CLANG_READ = "-Xclang=-fno-validate-pch"

def _precompiled_header_impl(ctx):
    if not ctx.attr._enabled[FlagInfo].value:
        return [platform_common.TemplateVariableInfo({"USE_PRECOMPILED_HEADER": "-Winvalid-pch"})]

    toolchain = find_cc_toolchain(ctx)
    clang = toolchain.compiler == "clang"

    # The header is compiled as an ordinary source, so that Bazel itself supplies exactly the flags that its users will get.
    source = ctx.actions.declare_file(ctx.label.name + ".cc")
    header = ctx.actions.declare_file(ctx.label.name + ".h")
    for generated in [source, header]:
        ctx.actions.write(generated, "".join(["#include <%s>\n" % name for name in ctx.attr.headers]))
    _, outputs = cc_common.compile(
        name = ctx.label.name,
        actions = ctx.actions,
        cc_toolchain = toolchain,
        feature_configuration = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain),
        srcs = [source],
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
        user_compile_flags = ctx.attr.copts + ["-xc++-header"] + (_CLANG_WRITE if clang else []),
        disallow_nopic_outputs = True,
    )
    compiled = outputs.pic_objects[0]
    if clang:
        files = [source, compiled]
        flags = "-include-pch %s %s" % (compiled.path, _CLANG_READ)
    else:
        beside_header = ctx.actions.declare_file(header.basename + ".gch")
        ctx.actions.symlink(output = beside_header, target_file = compiled)
        files = [source, header, beside_header]
        flags = "-include %s -Winvalid-pch" % header.path
    return [
        DefaultInfo(files = depset(files)),
        platform_common.TemplateVariableInfo({"USE_PRECOMPILED_HEADER": flags}),
    ]

precompiled_header = rule(
    implementation = _precompiled_header_impl,
    doc = "Its users list it in additional_compiler_inputs and toolchains, and add $(USE_PRECOMPILED_HEADER) to copts.",
    attrs = {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "headers": attr.string_list(),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_enabled": attr.label(default = "//:precompile"),
    },
    fragments = ["cpp"],
    toolchains = use_cc_toolchain(),
)
