"""Runs Python programs and tests on the pinned Python, with the package ampguard_tools on their path.

rules_python would download an interpreter of its own, and a build needs conda-forge and nothing else.
"""

_PYTHON = Label("@ampguard_python//:python")
_PACKAGE = Label("//tools/ampguard_tools")

# The GoogleTest programs that a test starts are not among the suite's, so they must not take Bazel's files for their own.
_BAZEL_VARIABLES = ["BAZEL_TEST", "XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE"]

def _program(ctx, arguments, files):
    variables = ["--unset=" + name for name in _BAZEL_VARIABLES]
    variables.append("PYTHONPATH=" + ctx.files._package[0].short_path.rpartition("/ampguard_tools/")[0])
    program = ctx.actions.declare_file(ctx.label.name)
    command = " ".join(["exec env"] + variables + [ctx.file._python.short_path] + arguments)
    ctx.actions.write(program, '#!/bin/sh\n%s "$@"\n' % command, is_executable = True)
    runfiles = ctx.runfiles(files + ctx.files.data + ctx.files._package + [ctx.file._python])
    return DefaultInfo(executable = program, runfiles = runfiles.merge_all([each[DefaultInfo].default_runfiles for each in ctx.attr.data]))

def _python_binary_impl(ctx):
    return [_program(ctx, ["-m", ctx.attr.module], [])]

def _python_test_impl(ctx):
    pytest = ["-m", "pytest", "-p", "no:cacheprovider", '--basetemp="$TEST_TMPDIR/pytest"', ctx.file.src.short_path]
    variables = {name: ctx.expand_location(value, ctx.attr.data) for name, value in ctx.attr.env.items()}
    return [_program(ctx, pytest, [ctx.file.src]), RunEnvironmentInfo(variables)]

_ATTRIBUTES = {
    "data": attr.label_list(allow_files = True),
    "_package": attr.label(default = _PACKAGE),
    "_python": attr.label(default = _PYTHON, allow_single_file = True),
}

python_binary = rule(
    implementation = _python_binary_impl,
    doc = "Runs a module of ampguard_tools under `bazel run`.",
    attrs = _ATTRIBUTES | {"module": attr.string(mandatory = True)},
    executable = True,
)

python_test = rule(
    implementation = _python_test_impl,
    doc = "Runs pytest on one file. The values of `env` can hold $(rootpath ...).",
    attrs = _ATTRIBUTES | {"env": attr.string_dict(), "src": attr.label(allow_single_file = [".py"], mandatory = True)},
    test = True,
)

def python_genrule(name, command, **kwargs):
    """A genrule whose `command` begins with the name of a module of ampguard_tools."""
    native.genrule(
        name = name,
        cmd = "PYTHONPATH=tools $(location %s) -m ampguard_tools.%s" % (_PYTHON, command),
        tools = [_PYTHON, _PACKAGE],
        **kwargs
    )
