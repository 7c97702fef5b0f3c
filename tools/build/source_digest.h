// These functions give digests of the sources that this program was built from. The script beside this file makes
// them.
#pragma once

namespace ampguard {

const char* source_digest();  // A case links this one.
const char* test_digest();    // Any other test links this one.

// In a case of another project, this gives the digest of that project's sources. The function is null in ours.
[[gnu::weak]] const char* own_digest();

// The code that file_hashes writes calls one of these before main(), with lines as sha256sum prints them. The first is
// for files of ampguard, and the second for those of another project. The harness defines them.
bool add_our_files(const char* hashes) noexcept;
bool add_own_files(const char* hashes) noexcept;

}  // namespace ampguard
