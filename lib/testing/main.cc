#include "ampguard/testing/environment.h"
#include "ampguard/testing/exception_message.h"
#include "tools/build/source_digest.h"

int main(int argc, char** argv) {
  return ampguard::testing::run_tests(argc, argv, ampguard::test_digest(), ampguard::testing::environment,
                                      ampguard::testing::message_of);
}
