"""The digest of the workspace that depends on ampguard, which goes into the results of its own cases."""

load(":prefix.bzl", "write_build_file")

_BUILD = """cc_library(
    name = "digest",
    srcs = ["digest.cc"],
    alwayslink = True,
    visibility = ["//visibility:public"],
)
"""

def _run(ctx, *arguments):
    script = ctx.path(Label("//tools/build:source_digest"))
    result = ctx.execute([script] + list(arguments), working_directory = str(ctx.workspace_root))
    if result.return_code != 0:
        fail(result.stderr)
    return result.stdout

# This is a repository, because no action can take "every source of the workspace" as its input.
def _own_sources_impl(ctx):
    for name in ["."] + _run(ctx, "--own-paths").splitlines():
        path = ctx.workspace_root.get_child(name)

        # Bazel fails once after a folder whose listing it watches has been deleted, but not for a folder inside a watched
        # tree. Only cases/ is watched as a tree, because that reads every file, and another folder may hold a data set.
        if name.startswith("./cases/"):
            continue
        if name == "./cases":
            ctx.watch_tree(path)
        elif path.is_dir:
            path.readdir(watch = "yes")
        else:
            ctx.watch(path)
    _run(ctx, "--own", ctx.path("digest.cc"))
    write_build_file(ctx, _BUILD)

own_sources_repository = repository_rule(implementation = _own_sources_impl)
