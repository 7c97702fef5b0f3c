"""This file makes a test of each <family>/<name>.cc. docs/suite/own_cases.md shows its use in another workspace."""

load("@ampguard_case_kinds//:kinds.bzl", "OF_THE_WORKSPACE", "OURS")
load("//tools/build:file_hashes.bzl", "file_hashes")
load("//tools/build:rules.bzl", "torch_library", "torch_test")

def case_names():
    """Finds the cases and loops of this package. A file <name>.<topic>.cc is no case, and holds further checks of <name>.

    Returns:
      Each case's <family>/<name>.
    """
    stems = [source.removesuffix(".cc") for source in native.glob(["*/*.cc"])]
    names = [stem for stem in stems if "." not in stem.split("/")[1]]
    for stem in stems:
        family, file = stem.split("/")
        name = family + "/" + file.split(".")[0]
        if name not in names:
            fail("cases/%s.cc has a dot in its name, so it adds checks to cases/%s.cc, which does not exist" % (stem, name))
    return names

# buildifier: disable=unnamed-macro
def ampguard_cases(deps = [], data = []):
    """Declares the tests, from cases/BUILD. A folder there with a BUILD file of its own is shared code, not a family.

    Args:
      deps: what the cases use besides ampguard, such as your models.
      data: files that they read. A case also gets each file <name>.* beside it.
    """
    is_ours = native.repo_name() == Label(":main").repo_name
    digest = [] if is_ours else [Label("@ampguard_own_sources//:digest")]
    kinds = OURS if is_ours else OF_THE_WORKSPACE
    names = case_names()

    # A loop's program has all scenarios, ampguard's and the workspace's. One file for them all compiles many times faster.
    sources = [source for source in kinds["scenarios"] if source.split(".")[0] in names]
    headers = native.glob([source.split("/")[0] + "/*.h" for source in sources], allow_empty = True)
    hashes = file_hashes(name = "hashes_of_scenarios", srcs = sources + headers, is_ours = is_ours)
    torch_library(
        name = "scenarios",
        testonly = True,
        srcs = sources,
        hdrs = headers,
        unity = "always",
        visibility = ["//visibility:public"],
        deps = deps + hashes + [Label("//harness/upstream")] + ([] if is_ours else [Label("//cases:scenarios")]),
        alwayslink = True,
    )
    shared = deps + digest + file_hashes(name = "hashes_of_data", srcs = data, data_of = deps, is_ours = is_ours)
    for name in names:
        family = name.split("/")[0]
        files = native.glob([name + ".*", family + "/*.h"], allow_empty = True)
        hashes = file_hashes(name = name + ".hashes", srcs = files, is_ours = is_ours)
        is_a_loop = name in kinds["loops"]
        torch_test(
            name = name,
            srcs = [file for file in files if file.endswith((".cc", ".h"))],
            data = depset(data + [file for file in files if not file.endswith((".cc", ".h"))]).to_list(),
            tags = [family],
            deps = shared + hashes + ([Label(":loop_main"), ":scenarios"] if is_a_loop else [Label(":main"), Label("//harness/upstream")]),
            # Each of a loop's scenarios has a time limit of its own, and on a GPU it starts CUDA anew.
            timeout = "eternal" if is_a_loop else "moderate",
        )
