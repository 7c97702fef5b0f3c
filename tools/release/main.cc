#include <iostream>

#include "tools/release/gate.h"

// tools/gate puts the root of the tree before the user's arguments.
int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "run this through tools/gate\n";
    return 2;
  }
  return ampguard::gate::run_gate(argv[1], {argv + 2, argv + argc}, std::cout, std::cerr);
}
