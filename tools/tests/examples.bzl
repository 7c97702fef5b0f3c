"""Puts the examples of headers and pages into a source, so that they are compiled and run."""

def source_with_examples(name, template, files, out):
    """The build fails if one of `files` has an example that `template` does not use."""
    native.genrule(
        name = name,
        srcs = [template] + files,
        outs = [out],
        cmd = "$(location with_examples) $(SRCS) >$@",
        tools = ["with_examples"],
    )
