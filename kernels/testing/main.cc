#include <algorithm>

#include "kernels/testing/records.h"
#include "tools/build/source_digest.h"

int main(int argc, char** argv) {
  return ampguard::testing::run_tests(argc, argv, ampguard::test_digest(), [] {
    const ampguard::kernels::CudaEnvironment cuda = ampguard::kernels::cuda_environment();
    const bool simulated = std::ranges::any_of(
        cuda.gpus, [](const std::string& name) { return name.find("not a GPU") != std::string::npos; });
    return ampguard::testing::Environment{
        .libtorch = "", .cudnn = "", .cuda = simulated ? ampguard::kernels::CudaEnvironment() : cuda};
  });
}
