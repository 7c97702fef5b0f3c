"""Makes a test of each <family>/<name>.cc. docs/suite/own_cases.md shows its use in another workspace."""

load("//tools/build:rules.bzl", "torch_test")

# buildifier: disable=unnamed-macro
def ampguard_cases(deps = [], data = [], long_cases = []):
    """Call it from cases/BUILD. A folder there with a BUILD file of its own is shared code, not a family.

    Args:
      deps: what the cases use besides ampguard, such as your models.
      data: files that they read.
      long_cases: the names of those whose checks are to be shared between two processes.
    """
    is_ours = native.repo_name() == Label(":main").repo_name
    digest = [] if is_ours else [Label("@ampguard_own_sources//:digest")]
    for source in native.glob(["*/*.cc"]):
        name = source.removesuffix(".cc")
        family = name.split("/")[0]
        torch_test(
            name = name,
            srcs = [source] + native.glob([family + "/*.h"], allow_empty = True),
            data = data + native.glob([name + ".json", name + ".*.json", name + ".py"], allow_empty = True),
            shard_count = 2 if name in long_cases else None,
            tags = [family],
            deps = deps + digest + [Label(":main"), Label("//harness/upstream")],
        )
