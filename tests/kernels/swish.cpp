// Swish on raw pointers, with a backward in C++ that is `factor` times the true one. It takes no float64.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <typename T, typename Rule>
void fill(const at::Tensor& x, const at::Tensor& other, const at::Tensor& out, Rule rule) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    float value = x.data_ptr<T>()[i];
    out.data_ptr<T>()[i] = rule(value, 1 / (1 + std::exp(-value)), float(other.data_ptr<T>()[i]));
  }
}

template <typename Rule>
at::Tensor each(const at::Tensor& x, const at::Tensor& other, Rule rule) {
  auto dense = x.contiguous(), out = at::empty_like(dense);
  if (x.scalar_type() == at::kBFloat16) {
    fill<at::BFloat16>(dense, other.contiguous(), out, rule);
  } else {
    fill<float>(dense, other.contiguous(), out, rule);
  }
  return out;
}

struct Swish : torch::autograd::Function<Swish> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, double factor, bool only_in_16_bits) {
    ctx->save_for_backward({x});
    ctx->saved_data["factor"] = only_in_16_bits && x.element_size() > 2 ? 1.0 : factor;
    return each(x, x, [](float value, float gate, float) { return value * gate; });
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    float factor = ctx->saved_data["factor"].toDouble();
    auto rule = [=](float value, float gate, float grad) { return factor * grad * gate * (1 + value * (1 - gate)); };
    return {each(ctx->get_saved_variables()[0], grads[0], rule), at::Tensor(), at::Tensor()};
  }
};

at::Tensor swish(const at::Tensor& x, double factor, bool only_in_16_bits) {
  return Swish::apply(x, factor, only_in_16_bits);
}

void add_into(const at::Tensor& total, const at::Tensor& values) {
  for (int64_t i = 0; i < values.numel(); ++i) static_cast<float*>(total.data_ptr())[i] += 1;
}

TORCH_LIBRARY(gradguard_tests, library) { library.def("swish", swish); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("swish", swish);
  module.def("add_into", add_into);
}
