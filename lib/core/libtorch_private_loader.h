// The one use of LibTorch's private interfaces that has to be installed, because data loaders are templates.
// internal/libtorch_private.h has the others.
#pragma once

namespace ampguard::internal {

template <class Loader>
struct LoaderAccess : Loader {
  static void drain(Loader& loader) { (loader.*&LoaderAccess::shuttle_).drain(); }
};

// A loader with workers refuses to begin again while batches of an epoch that was broken off are still under way.
template <class Loader>
void forget_prefetched_batches(Loader& loader) {
  LoaderAccess<Loader>::drain(loader);
}

}  // namespace ampguard::internal
