// What a script saw when it ran a check's scenario on the real upstream release. docs/suite/witnesses.md has the
// format.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/check.h"
#include "harness/perform.h"

namespace ampguard::harness {

// Gives each check its part of the record beside the case's file, if there is one.
void attach_witness(Case& failure, const std::filesystem::path& case_file);

// Where the reported arm differs from its witness, a line each. Empty if they agree.
std::string disagreements(const Check& check, const Performance& reported, const std::vector<Violation>& violations);

// "stock", "witnessed on torch 1.4.0, mended in torch 1.5.0" or "modelled".
std::string evidence_of(const Check& check);

}  // namespace ampguard::harness
