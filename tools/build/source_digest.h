// These functions give digests of the sources that this program was built from. The script beside this file makes
// them.
#pragma once

namespace ampguard {

const char* source_digest();  // A case links this one.
const char* test_digest();    // Any other test links this one.

// In a case of another project, this gives the digest of that project's sources. The function is null in ours.
[[gnu::weak]] const char* own_digest();

}  // namespace ampguard
