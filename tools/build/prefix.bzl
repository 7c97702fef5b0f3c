"""What the repository rules share: installing a pinned environment, and linking against a folder."""

def install(ctx, name):
    """Installs tools/env/NAME.yml unless the user's cache has it.

    Args:
      ctx: the repository context.
      name: the environment.

    Returns:
      The path of its prefix.
    """
    ctx.watch(Label("//tools/env:%s.yml" % name))
    for variable in ["AMPGUARD_CACHE", "XDG_CACHE_HOME"]:
        ctx.getenv(variable)
    ctx.report_progress("installing " + name)
    result = ctx.execute([ctx.path(Label("//tools/env:install")), name], quiet = False, timeout = 7200)
    if result.return_code != 0:
        fail(result.stderr.strip().split("\n")[-1])
    prefix = ctx.path(result.stdout.strip())

    # With this, Bazel installs again if someone clears the cache.
    ctx.watch(prefix.get_child(".ampguard-installed"))
    return prefix

def quoted(flag):
    """Keeps a path whole through the expansion and word splitting that Bazel applies to linkopts."""
    return "'%s'" % flag.replace("$", "$$").replace("'", "'\\''")

def search_flags(folder):
    """Linker flags that find shared libraries where they lie: they locate each other by relative paths."""
    return [quoted("-L%s" % folder), quoted("-Wl,-rpath,%s" % folder), "-Wl,--allow-shlib-undefined"]

def write_build_file(ctx, *targets):
    """Writes the repository's BUILD file from the texts of its targets."""
    ctx.file("BUILD", 'load("@rules_cc//cc:defs.bzl", "cc_library")\n' + "".join(targets))

def header_library(name, patterns, includes = ["include"], linkopts = [], deps = []):
    """The BUILD text for one prebuilt library."""
    return """
cc_library(
    name = %r,
    hdrs = glob(%r, allow_empty = True),
    # Bazel 9 needs this to keep these headers' warnings out of the build.
    features = ["system_include_paths"],
    includes = %r,
    linkopts = %r,
    deps = %r,
    visibility = ["//visibility:public"],
)
""" % (name, patterns, includes, linkopts, deps)
