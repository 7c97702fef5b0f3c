load("//lib:folder.bzl", "library_folder")

library_folder(
    name = "io",
    implementation_deps = ["@ampguard_libraries//:json"],
)
