// What Rust needs from libtorch and tch does not offer.
#include <c10/core/impl/VirtualGuardImpl.h>

#include "abi.h"

namespace spatial_hash {

// tch's Kind lacks some dtypes, and a value buffer may have any.
ElementType spatial_hash_element_type(const at::Tensor* tensor) noexcept {
  const auto type = tensor->scalar_type();
  static const auto names = [] {
    std::array<std::string, c10::NumScalarTypes> all;
    for (size_t code = 0; code < all.size(); ++code) {
      try {
        all[code] = c10::getDtypeNames(static_cast<c10::ScalarType>(code)).first;
      } catch (const std::exception&) {
        all[code] = "an unknown dtype";
      }
    }
    return all;
  }();
  const std::string& name = names[static_cast<size_t>(type)];
  return {static_cast<int32_t>(type), tensor->dtype().itemsize(), {name.data(), name.size()}};
}

// Goes through the device-neutral interface, since c10/cuda needs the CUDA toolkit's headers.
bool spatial_hash_current_stream(int32_t device, void** stream) noexcept {
  try {
    const c10::Device cuda(c10::kCUDA, static_cast<c10::DeviceIndex>(device));
    *stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(cuda).native_handle();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace spatial_hash
