// A case's program prints a short summary in place of GoogleTest's usual output: what differs, the file and line, and
// the command that reruns the check. Nothing is cut when only one test is selected, as it is by that command, and the
// XML file always holds every detail.
#pragma once

#include <string>

namespace ampguard::harness {

// This function replaces GoogleTest's printer. A rank keeps that printer, because a rank exits in mid-test.
void print_briefly(const std::string& case_name);

}  // namespace ampguard::harness
