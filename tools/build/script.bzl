"""Runs a script as a program or a test. rules_shell does the same, but a WORKSPACE of Bazel 7 does not have it."""

def _script_impl(ctx):
    program = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.symlink(output = program, target_file = ctx.file.src, is_executable = True)
    runfiles = ctx.runfiles(ctx.files.data).merge_all([each[DefaultInfo].default_runfiles for each in ctx.attr.data])
    return [DefaultInfo(executable = program, runfiles = runfiles)]

_ATTRIBUTES = {
    "data": attr.label_list(allow_files = True),
    "src": attr.label(allow_single_file = True, mandatory = True),
}

script_binary = rule(implementation = _script_impl, attrs = _ATTRIBUTES, executable = True)

script_test = rule(implementation = _script_impl, attrs = _ATTRIBUTES, test = True)
