// These are the settings that this program was built with. In a list, each entry has a line of its own.
#pragma once

namespace ampguard {

struct BuildSettings {
  const char* compiler;
  const char* flags;   // Every C++ file and every link gets this list.
  const char* system;  // This is "bazel" or "cmake".
  // These two lists repeat the build. The variables are those of the environment, and the options are the system's.
  const char* variables;
  const char* options;
};

extern const BuildSettings kBuildSettings;

}  // namespace ampguard
