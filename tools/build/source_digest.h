// Digests of the sources that this program was built from. The build generates them with the script beside this file.
#pragma once

namespace ampguard {

const char* source_digest();  // in a case
const char* test_digest();    // in any other test

// Of another project's sources, in a case of that project. It is null in ours.
[[gnu::weak]] const char* own_digest();

}  // namespace ampguard
