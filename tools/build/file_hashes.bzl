"""Links the hashes of a case's own files into its program, so that a change to one case leaves the others alone."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def _file_hashes_impl(ctx):
    needed = [target[DefaultInfo].default_runfiles.files for target in ctx.attr.srcs + ctx.attr.data_of]

    # The gate can compare only what lies in the tree.
    files = [
        file
        for file in depset(ctx.files.srcs, transitive = needed).to_list()
        if file.is_source and file.owner.repo_name == ctx.label.repo_name
    ]
    paths = ctx.actions.args()
    paths.add_all([(file.owner.package + "/" + file.owner.name).removeprefix("/") for file in files])
    paths.set_param_file_format("multiline")
    listing = ctx.actions.declare_file(ctx.label.name + ".txt")
    ctx.actions.write(listing, paths)
    source = ctx.actions.declare_file(ctx.label.name + ".cc")
    ctx.actions.run(
        executable = ctx.executable._script,
        arguments = ["our" if ctx.attr.is_ours else "own", ctx.label.workspace_root or ".", listing.path, source.path],
        inputs = files + [listing],
        outputs = [source],
        mnemonic = "HashFiles",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([source]))]

_file_hashes_source = rule(
    implementation = _file_hashes_impl,
    attrs = {
        "data_of": attr.label_list(),
        "is_ours": attr.bool(),
        "srcs": attr.label_list(allow_files = True),
        "_script": attr.label(default = ":file_hashes", allow_single_file = True, executable = True, cfg = "exec"),
    },
)

def file_hashes(name, srcs, is_ours, data_of = []):
    """Declares a library that adds the hashes to a program's results.

    Args:
      name: the library's name.
      srcs: the files.
      is_ours: whether they are ampguard's, and not those of a project that depends on it.
      data_of: targets whose data files count too.

    Returns:
      The library, as a list for `deps`.
    """
    _file_hashes_source(name = name + "_source", testonly = True, srcs = srcs, data_of = data_of, is_ours = is_ours)
    cc_library(name = name, testonly = True, srcs = [name + "_source"], linkstatic = True, alwayslink = True)
    return [name]
