// Runs the model that save_model.py wrote, with no Python: run_model LIBRARY MODEL [DEVICE]
// Reads points from standard input, as "x y z", and prints for each one the label of its voxel and
// its number of neighbours.
#include <ATen/ops/tensor.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <iterator>
#include <vector>

void run(const char* model_path, at::Device device) {
  torch::jit::Module model = torch::jit::load(model_path, device);

  std::vector<float> numbers(std::istream_iterator<float>(std::cin), {});
  TORCH_CHECK(std::cin.eof() && numbers.size() % 3 == 0, "the input must be lines of x y z");
  const at::Tensor points = at::tensor(numbers).view({-1, 3}).to(device);

  const auto results = model.forward({points}).toTuple();
  const at::Tensor labels = results->elements()[0].toTensor().cpu();
  const at::Tensor counts = results->elements()[1].toTensor().cpu();
  for (int64_t row = 0; row < points.size(0); ++row) {
    std::cout << labels[row].item<int64_t>() << ' ' << counts[row].item<int64_t>() << '\n';
  }
}

int main(int count, char** arguments) {
  if (count < 3 || count > 4) {
    std::cerr << "usage: run_model LIBRARY MODEL [DEVICE] < POINTS\n";
    return 2;
  }
  // Loading the library registers its operators, which must come before loading the model.
  if (!dlopen(arguments[1], RTLD_NOW)) {
    std::cerr << dlerror() << "\nThe library must be built against this program's torch, and "
              << "without the `python` feature.\n";
    return 1;
  }
  try {
    run(arguments[2], at::Device(count == 4 ? arguments[3] : "cpu"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
