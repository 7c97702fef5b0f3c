#include "tools/release/rules.h"

#include <toml++/toml.h>

#include <sstream>

#include "tools/release/text.h"

namespace ampguard::gate {
namespace {

// A10 is not A100.
bool has_words(std::string name, std::string words) {
  for (std::string* text : {&name, &words}) {
    for (char& letter : *text)
      letter = std::isalnum(static_cast<unsigned char>(letter)) != 0 ? static_cast<char>(std::tolower(letter)) : ' ';
    *text = " " + one_line(*text + " ");
  }
  return name.find(words) != std::string::npos;
}

void require(bool condition, const toml::node& where, const std::string& problem) {
  if (!condition) throw std::runtime_error("line " + std::to_string(where.source().begin.line) + ": " + problem);
}

const toml::table& table_of(const toml::node& node, const std::vector<std::string>& keys) {
  require(node.is_table(), node, "expected a table with " + joined(keys, ", "));
  for (const auto& [key, value] : *node.as_table()) {
    require(std::ranges::count(keys, key.str()) > 0, value,
            "'" + std::string(key.str()) + "' is none of " + joined(keys, ", "));
  }
  return *node.as_table();
}

std::string text_in(const toml::table& table, const std::string& key, bool needed) {
  const toml::node* value = table.get(key);
  require(value != nullptr || !needed, table, key + " is missing");
  if (value == nullptr) return "";
  // As a number, LibTorch 2.10 would be 2.1.
  require(value->is_string(), *value, key + " has to be in quotes");
  std::string text = one_line(printable(value->as_string()->get()));
  if (text.ends_with(' ')) text.pop_back();
  require(!text.empty(), *value, key + " is empty");
  return text;
}

Column parse_environment(const std::string& name, const toml::node& node) {
  const toml::table& table = table_of(node, {"backend", "gpu", "libtorch"});
  Column column{name, text_in(table, "backend", true), text_in(table, "gpu", false), text_in(table, "libtorch", false)};
  require(!name.empty(), node, "an environment needs a name");
  require(is_backend(column.backend), node, "there is no back end named " + column.backend);
  require(column.gpu.empty() || column.backend == "cuda", node, "only cuda runs on a GPU");
  require(column.libtorch.find_first_not_of("0123456789.") == std::string::npos, node,
          "libtorch is a version such as \"2.14\"");
  return column;
}

Quarantine parse_quarantine(const toml::node& node, const std::vector<std::string>& environments) {
  const toml::table& table = table_of(node, {"case", "check", "environment", "reason", "until"});
  const std::optional<toml::date> until = table["until"].value_exact<toml::date>();
  require(until.has_value(), node, "until has to be a date with no quotes, such as 2027-01-31");
  Quarantine entry{text_in(table, "case", true), text_in(table, "check", true), text_in(table, "environment", false),
                   text_in(table, "reason", true), (std::ostringstream() << *until).str()};
  require(entry.environment.empty() || std::ranges::count(environments, entry.environment) > 0, node,
          "there is no environment named " + entry.environment);
  return entry;
}

}  // namespace

bool Column::takes(const Environment& environment) const {
  // A runner that has only tested the kernels names no LibTorch.
  const std::string& version = environment.at("libtorch");
  const std::string numbers = version.substr(0, version.find_first_not_of("0123456789.")) + ".";
  if (!libtorch.empty() && !version.empty() && !numbers.starts_with(libtorch + ".")) return false;

  // The tests run on the first GPU.
  const std::string& gpus = environment.at("gpus");
  return gpu.empty() || has_words(gpus.substr(0, gpus.find(", ")), gpu);
}

std::string Column::description() const {
  return backend + (gpu.empty() ? "" : " on " + gpu) + (libtorch.empty() ? "" : ", LibTorch " + libtorch);
}

std::vector<std::string> Rules::required() const {
  std::vector<std::string> names;
  for (const Column& column : columns) {
    if (column.required) names.push_back(column.name);
  }
  return names;
}

std::vector<std::string> Rules::backends() const {
  std::vector<std::string> names;
  for (const std::string_view backend : kBackends) {
    const auto needs_it = [&](const Column& column) { return column.required && column.backend == backend; };
    if (std::ranges::any_of(columns, needs_it)) names.emplace_back(backend);
  }
  return names;
}

std::vector<Column> columns_for(const std::vector<std::string>& required_backends) {
  std::vector<Column> columns;
  for (const std::string_view each : kBackends) {
    const std::string backend(each);
    columns.push_back(
        {.name = backend, .backend = backend, .required = std::ranges::count(required_backends, backend) > 0});
  }
  return columns;
}

void read_fleet(Rules& rules, const std::string& text) try {
  const toml::table file = toml::parse(text);
  table_of(file, {"environments", "quarantine"});
  const toml::table* environments = file["environments"].as_table();
  if (environments == nullptr || environments->empty()) throw std::runtime_error("it has no [environments.<name>]");
  std::multimap<toml::source_position, Column> as_written;
  for (const auto& [name, node] : *environments)
    as_written.emplace(node.source().begin, parse_environment(printable(name.str()), node));
  rules.columns.clear();
  for (const auto& [position, column] : as_written) rules.columns.push_back(column);
  rules.is_fleet = true;

  if (const toml::node* entries = file.get("quarantine")) {
    require(entries->is_array(), *entries, "each entry begins with [[quarantine]]");
    for (const toml::node& entry : *entries->as_array())
      rules.quarantine.push_back(parse_quarantine(entry, rules.required()));
  }
} catch (const toml::parse_error& error) {
  throw std::runtime_error("line " + std::to_string(error.source().begin.line) + ": " + error.what());
}

}  // namespace ampguard::gate
