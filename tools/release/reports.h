// The verdict in each of its forms.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tools/release/verdict.h"

namespace ampguard::gate {

std::string verdict_json(const Verdict& verdict, const Results& results);
std::string junit_xml(const Verdict& verdict);
std::string summary_markdown(const Verdict& verdict, const Results& results);
std::string terminal_table(const Verdict& verdict);
// `history` is from oldest to newest. The page's links start from the folder `out`.
std::string report_html(const Verdict& verdict, const Results& results, const std::vector<EarlierVerdict>& history,
                        const std::filesystem::path& out);

// Each kind of evidence that the case's checks have, with its versions.
std::string evidence_in(const Subject& subject);

// What the verdict rests on, and what it leaves out.
std::string headline(const Verdict& verdict);

// The status, and whether it is in quarantine.
std::string label_of(const Cell& cell);

}  // namespace ampguard::gate
