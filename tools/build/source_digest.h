#pragma once

namespace ampguard {

// Of the sources that this program was built from. The build generates it with the script beside this file.
const char* source_digest();

}  // namespace ampguard
