// Registers every operator that Rust lists, each with the same boxed kernel. Adding an operator
// therefore needs no C++, unless it has a derivative: its schema stands beside its Rust function.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>

#include <cstdio>
#include <list>
#include <utility>

#include "abi.h"
#include "derivatives.h"

namespace spatial_hash {

struct Reply {
  c10::SmallVector<at::Tensor, 8> tensors;
  Failure failure = Failure::None;
  std::string message;
};

void spatial_hash_reply_tensor(Reply* reply, const at::Tensor* tensor) noexcept {
  reply->tensors.push_back(*tensor);
}

void spatial_hash_reply_failure(Reply* reply, Failure failure, Text message) noexcept {
  reply->failure = failure;
  reply->message.assign(message.data, message.length);
}

namespace {

// Describes boxed arguments to Rust, and owns the elements of their lists meanwhile.
class Arguments {
 public:
  void add(const std::string& name, const c10::IValue& value) {
    const auto push = [&](ArgumentType type, size_t integer, double real, const void* data) {
      all.push_back({{name.data(), name.size()}, type, static_cast<int64_t>(integer), real, data});
    };
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      push(ArgumentType::None, 0, 0, nullptr);
    } else if (value.isTensor()) {
      push(ArgumentType::Tensor, 0, 0, &value.toTensor());
    } else if (value.isBool()) {
      push(ArgumentType::Bool, value.toBool(), 0, nullptr);
    } else if (value.isDouble()) {
      push(ArgumentType::Float, 0, value.toDouble(), nullptr);
    } else if (value.isString()) {
      push(ArgumentType::Str, value.toStringRef().size(), 0, value.toStringRef().data());
    } else if (value.isDoubleList()) {
      const auto& list = float_lists_.emplace_back(value.toDoubleVector());
      push(ArgumentType::FloatList, list.size(), 0, list.data());
    } else if (value.isList()) {
      const auto& list = int_lists_.emplace_back(value.toIntVector());
      push(ArgumentType::IntList, list.size(), 0, list.data());
    } else {
      TORCH_CHECK(value.isInt(), name, " must be a real number, and within int64 if an integer");
      push(ArgumentType::Int, value.toInt(), 0, nullptr);
    }
  }

  c10::SmallVector<Argument, 16> all;

 private:
  std::list<std::vector<int64_t>> int_lists_;
  std::list<std::vector<double>> float_lists_;
};

bool is_written(const c10::Argument& declared) {
  return declared.alias_info() && declared.alias_info()->isWrite();
}

// Rust takes a tensor to be the bytes at its address. This makes that so, or refuses the tensor.
void expose_memory(const c10::OperatorHandle& op, const c10::Argument& declared,
                   at::Tensor& tensor) {
  // A storage can shrink under its tensors, as FSDP's do between uses.
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  const size_t held = tensor.has_storage() ? tensor.storage().nbytes() : 0;
  TORCH_CHECK(held >= needed, op.schema().name(), ": ", declared.name(), " must have a storage of ",
              needed, " bytes or more, got ", held);

  const bool is_lazy = tensor.is_conj() || tensor.is_neg();
  if (is_written(declared)) {
    TORCH_CHECK(!is_lazy, op.schema().name(), ": ", declared.name(),
                " is written in place, so it must not be a conjugated or negated view");
    TORCH_CHECK(!tensor.is_inference() || c10::InferenceMode::is_enabled(), op.schema().name(),
                ": ", declared.name(),
                " is an inference tensor, so it can be written only in inference mode");
  } else if (is_lazy) {
    tensor = tensor.detach().clone();
  }
}

class RustKernel final : public c10::OperatorKernel {
 public:
  explicit RustKernel(size_t index) : index_(index) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const auto& declared = op.schema().arguments();
    c10::IValue* values = stack->data() + (stack->size() - declared.size());
    Arguments arguments;
    c10::OptionalDeviceGuard device_guard;
    for (size_t i = 0; i < declared.size(); ++i) {
      if (values[i].isTensor() && values[i].toTensor().defined()) {
        at::Tensor& tensor = values[i].toTensor();
        if (tensor.is_cuda() && !device_guard.current_device()) {
          device_guard.reset_device(tensor.device());
        }
        expose_memory(op, declared[i], tensor);
      }
      arguments.add(declared[i].name(), values[i]);
    }

    Reply reply;
    {
      at::AutoDispatchBelowADInplaceOrView no_autograd;
      const Request request{arguments.all.data(), arguments.all.size(), &reply};
      spatial_hash_call(index_, &request);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, reply.failure != Failure::OutOfMemory, reply.message);
    TORCH_CHECK_INDEX(reply.failure != Failure::Index, reply.message);
    TORCH_CHECK(reply.failure == Failure::None, reply.message);
    TORCH_INTERNAL_ASSERT(reply.tensors.size() == op.schema().returns().size());
    // `(a!)` alone does not tell autograd that the data changed.
    for (size_t i = 0; i < declared.size(); ++i) {
      if (is_written(declared[i]) && arguments.all[i].type == ArgumentType::Tensor) {
        torch::autograd::impl::bump_version(values[i].toTensor());
      }
    }
    torch::jit::drop(*stack, declared.size());
    for (auto& tensor : reply.tensors) stack->emplace_back(std::move(tensor));
  }

 private:
  size_t index_;
};

// Passes a call on to another operator, whose arguments are boxed alike.
class Forwarder final : public c10::OperatorKernel {
 public:
  explicit Forwarder(const std::string& name)
      : target_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    target_.callBoxed(stack);
  }

 private:
  c10::OperatorHandle target_;
};

// Returns the operator's name, with its namespace.
std::string define(torch::Library& library, const std::string& declaration, bool waits) {
  auto schema = torch::schema(declaration.c_str());
  const std::string name = "spatial_hash::" + schema.name();
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  if (waits) tags.push_back(at::Tag::cudagraph_unsafe);
  library.def(std::move(schema), std::as_const(tags));
  return name;
}

// AOTInductor passes a ScalarType in another numbering, but an int as it is. So an operator that
// takes a dtype decomposes into `_<name>_coded`, which takes its code and has the kernel.
std::string define_with_codes(torch::Library& library, const std::string& declaration, bool waits) {
  constexpr std::string_view dtype = "ScalarType ";
  if (declaration.find(dtype) == std::string::npos) return define(library, declaration, waits);
  std::string coded = (declaration[0] == '_' ? "" : "_") + declaration;
  coded.insert(coded.find('('), "_coded");
  for (size_t at; (at = coded.find(dtype)) != std::string::npos;) {
    coded.replace(at, dtype.size(), "int ");
  }
  const std::string inner = define(library, coded, waits);
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Forwarder>(inner));
  library.impl(define(library, declaration, waits).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, std::move(kernel)));
  return inner;
}

void register_rust_operators(torch::Library& library) {
  OperatorInfo info{};
  for (size_t index = 0; spatial_hash_operator_info(index, &info); ++index) {
    const std::string name =
        define_with_codes(library, {info.schema.data, info.schema.length}, info.waits);
    for (const auto device : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
      auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<RustKernel>(index));
      library.impl(name.c_str(), torch::dispatch(device, std::move(kernel)));
    }
    const Rule* rule = find_rule(name.substr(name.rfind(':') + 1));
    auto autograd = rule ? autograd_kernel(*rule) : torch::CppFunction::makeFallthrough();
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd, std::move(autograd)));
    // Torch's fallback for lazy views fails after it has run an operator that writes in place.
    for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
      library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFallthrough()));
    }
  }
}

// TorchScript and torch.compile merge equal calls, which would make two maps share their tensors.
// Neither merges `empty`, so the operators that make a map pass a new one to their Rust half.
using Map = std::tuple<at::Tensor, at::Tensor>;

template <class Signature>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

Map hashmap_create(c10::SymInt capacity, int64_t key_dim, at::ScalarType key_dtype,
                   at::Device device, std::string_view backend) {
  static const auto create =
      find_operator<Map(const at::Tensor&, c10::SymInt, int64_t, std::string_view)>(
          "spatial_hash::_hashmap_create");
  return create.call(at::empty({0}, at::dtype(key_dtype).device(device)), std::move(capacity),
                     key_dim, backend);
}

Map hashmap_reserve(const at::Tensor& table, const at::Tensor& key_buffer, c10::SymInt capacity) {
  static const auto reserve =
      find_operator<Map(const at::Tensor&, const at::Tensor&, const at::Tensor&, c10::SymInt)>(
          "spatial_hash::_hashmap_reserve");
  return reserve.call(at::empty({0}, at::device(table.device())), table, key_buffer,
                      std::move(capacity));
}

template <class Function>
void register_factory(torch::Library& library, const char* declaration, Function function) {
  auto schema = torch::schema(declaration, c10::AliasAnalysisKind::CONSERVATIVE);
  const std::string name = schema.name();
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  library.def(std::move(schema), tags);
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function));
}

// Python checks this before it loads the library; a C++ program cannot. Throwing from a static
// initialiser would abort that program, so it is told, and gets no operators.
bool is_built_for_this_torch() {
  const uint64_t version = aoti_torch_abi_version();
  const int major = version >> 56, minor = (version >> 48) & 0xff;
  if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return true;
  std::fprintf(stderr,
               "spatial_hash was built for torch " TORCH_VERSION ", but this is torch %d.%d, so it "
               "registers no operators. Build it again against this torch.\n",
               major, minor);
  return false;
}

}  // namespace

TORCH_LIBRARY(spatial_hash, library) {
  if (!is_built_for_this_torch()) return;
  register_rust_operators(library);
  register_factory(library,
                   "hashmap_create(SymInt capacity, int key_dim, ScalarType key_dtype, "
                   "Device device, str backend=\"flat\") -> (Tensor table, Tensor key_buffer)",
                   TORCH_FN(hashmap_create));
  register_factory(library,
                   "hashmap_reserve(Tensor table, Tensor key_buffer, SymInt capacity) "
                   "-> (Tensor table, Tensor key_buffer)",
                   TORCH_FN(hashmap_reserve));
}

}  // namespace spatial_hash
