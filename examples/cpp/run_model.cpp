// Runs the model that save_model.py wrote, with no Python:
//   run_model LIBRARY MODEL [DEVICE] [--gradient]
// Reads points from standard input, as "x y z", and prints for each one the label of its voxel and
// its number of neighbours, or with --gradient the gradient of the model's energy.
#include <ATen/ops/tensor.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <iterator>
#include <string_view>
#include <vector>

at::Tensor read_points() {
  std::vector<float> numbers(std::istream_iterator<float>(std::cin), {});
  TORCH_CHECK(std::cin.eof() && numbers.size() % 3 == 0, "the input must be lines of x y z");
  return at::tensor(numbers).view({-1, 3});
}

void print_labels(torch::jit::Module& model, const at::Tensor& points) {
  const auto results = model.forward({points}).toTuple();
  const at::Tensor labels = results->elements()[0].toTensor().cpu();
  const at::Tensor counts = results->elements()[1].toTensor().cpu();
  for (int64_t row = 0; row < points.size(0); ++row) {
    std::cout << labels[row].item<int64_t>() << ' ' << counts[row].item<int64_t>() << '\n';
  }
}

void print_gradient(torch::jit::Module& model, const at::Tensor& points) {
  model.run_method("energy", points.requires_grad_()).toTensor().backward();
  const at::Tensor gradient = points.grad().cpu();
  const auto rows = gradient.accessor<float, 2>();
  for (int64_t row = 0; row < points.size(0); ++row) {
    std::cout << rows[row][0] << ' ' << rows[row][1] << ' ' << rows[row][2] << '\n';
  }
}

int main(int count, char** arguments) {
  const bool wants_gradient = count > 1 && std::string_view(arguments[count - 1]) == "--gradient";
  count -= wants_gradient;
  if (count < 3 || count > 4) {
    std::cerr << "usage: run_model LIBRARY MODEL [DEVICE] [--gradient] < POINTS\n";
    return 2;
  }
  // Loading the library registers its operators, which must come before loading the model.
  if (!dlopen(arguments[1], RTLD_NOW)) {
    std::cerr << dlerror() << "\nThe library must be built against this program's torch, and "
              << "without the `python` feature.\n";
    return 1;
  }
  try {
    const at::Device device(count == 4 ? arguments[3] : "cpu");
    torch::jit::Module model = torch::jit::load(arguments[2], device);
    (wants_gradient ? print_gradient : print_labels)(model, read_points().to(device));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
