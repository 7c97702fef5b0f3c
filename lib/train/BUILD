load("//lib:folder.bzl", "library_folder")

library_folder(
    name = "train",
    implementation_deps = ["@ampguard_libraries//:json"],
)
