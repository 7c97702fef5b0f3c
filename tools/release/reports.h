// The verdict in each of its forms.
#pragma once

#include <string>

#include "tools/release/verdict.h"

namespace ampguard::gate {

std::string verdict_json(const Verdict& verdict, const Results& results);
// Reads what verdict_json() of this or any earlier release wrote. Throws on anything else.
Baseline parse_baseline(const std::string& content);

std::string junit_xml(const Verdict& verdict);
std::string summary_markdown(const Verdict& verdict, const Results& results);
std::string terminal_table(const Verdict& verdict);
std::string report_html(const Verdict& verdict, const Results& results);

// Each kind of evidence that the case's checks have, with its versions.
std::string evidence_in(const CaseResults& results);

// One sentence that says on which back ends the verdict rests.
std::string headline(const Verdict& verdict);

}  // namespace ampguard::gate
