"""Writes down the flags of the current configuration, and the variables and options that would give it again."""

load("@ampguard_variables//:variables.bzl", "VARIABLES")
load("@rules_cc//cc:defs.bzl", "cc_common")
load("@rules_cc//cc:find_cc_toolchain.bzl", "find_cc_toolchain", "use_cc_toolchain")
load(":flags.bzl", "FlagInfo")

def _build_settings_impl(ctx):
    cpp = ctx.fragments.cpp
    features = cc_common.configure_features(
        ctx = ctx,
        cc_toolchain = find_cc_toolchain(ctx),
        requested_features = ctx.features,
        unsupported_features = ctx.disabled_features,
    )
    flags = cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = "c++-compile",
        variables = cc_common.create_compile_variables(
            cc_toolchain = find_cc_toolchain(ctx),
            feature_configuration = features,
            user_compile_flags = cpp.copts + cpp.cxxopts,
        ),
    )
    mode = ctx.var["COMPILATION_MODE"]
    options = [] if mode == "fastbuild" else ["--compilation_mode=" + mode]
    for name, values in [("copt", cpp.copts), ("cxxopt", cpp.cxxopts), ("linkopt", cpp.linkopts), ("features", ctx.features)]:
        options += ["--%s=%s" % (name, value) for value in values]
    if ctx.attr._cuda[FlagInfo].value:
        options += ["--@ampguard//:cuda", "--@ampguard//:cuda_archs=" + ",".join(ctx.attr._cuda_archs[FlagInfo].value)]

    # One file for a whole folder is optimised differently.
    if ctx.attr._unity[FlagInfo].value:
        options.append("--@ampguard//:unity")
    source = ctx.actions.declare_file(ctx.label.name + ".cc")
    lists = {"flags": list(flags) + cpp.linkopts, "options": options, "system": ["bazel"], "variables": VARIABLES}
    ctx.actions.expand_template(
        template = ctx.file._template,
        output = source,
        substitutions = {"@%s@" % name: "\n".join(entries) for name, entries in lists.items()},
    )
    return [DefaultInfo(files = depset([source]))]

build_settings_source = rule(
    implementation = _build_settings_impl,
    attrs = {
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_cuda": attr.label(default = "//:cuda"),
        "_cuda_archs": attr.label(default = "//:cuda_archs"),
        "_template": attr.label(default = ":build_settings.cc.in", allow_single_file = True),
        "_unity": attr.label(default = "//:unity"),
    },
    fragments = ["cpp"],
    toolchains = use_cc_toolchain(),
)
