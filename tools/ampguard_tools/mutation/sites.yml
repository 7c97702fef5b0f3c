# The places where tools/mutate --generated can plant a fault, as rules of ast-grep.
id: comparison flipped
language: cpp
rule:
  kind: binary_expression
  has: { field: operator, regex: "^(<|<=|>|>=|==|!=)$" }
  # clang-format puts spaces round an operator, and none round a template's brackets.
  regex: '\s(<|<=|>|>=|==|!=)\s'
  inside: { kind: compound_statement, stopBy: end }
  not:
    inside:
      any: [{ kind: static_assert_declaration }, { kind: declaration, regex: "^(static )?constexpr" }]
      stopBy: end
---
id: statement dropped
language: cpp
rule:
  kind: expression_statement
  inside: { kind: compound_statement, stopBy: end }
  # The parser takes the body of `for (int index = 0; const auto& each : all)` apart, and this keeps out its pieces.
  regex: ";$"
---
id: widening removed
language: cpp
rule:
  any: [{ kind: identifier }, { kind: qualified_identifier }]
  regex: "^(internal::)?widened$"
  inside: { kind: call_expression, field: function }
