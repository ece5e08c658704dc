// Runs a block's `wgmma`. Each warp of a warpgroup computes its own 16 rows as soon as it starts
// the product. Checked mode then makes sure that any later time, up to the wait, would have done
// too.
#pragma once

#include "block_memory.h"
#include "byte_products.h"
#include "matrix_descriptor.h"
#include "products_in_flight.h"
#include "tensor_cores.h"

class Warpgroups {
 public:
  explicit Warpgroups(BlockMemory& memory) : memory_(memory) {}

  void Prepare(const Launch& launch) {
    warps_in_groups_ = launch.threads() / 128 * 4;
    in_flight_.clear();
    for (u32 warp = 0; launch.checks_wgmma() && warp < launch.warps(); warp++) {
      in_flight_.emplace_back(warp, launch.kernel->register_bytes, memory_.proxy);
    }
  }

  // Those of the warp that is running, or null if they are not checked.
  ProductsInFlight* in_flight() { return in_flight_.empty() ? nullptr : &in_flight_[memory_.warp]; }

  void EndBlock() {
    for (u32 warp = 0; warp < in_flight_.size(); warp++) {
      if (in_flight_[warp].history() == in_flight_[warp / 4 * 4].history()) continue;
      memory_.warp = warp;
      Throw(0, "the warps of a warpgroup did not all run the same wgmma with the same descriptors");
    }
    for (ProductsInFlight& products : in_flight_) products.EndBlock();
  }

  void Multiply(const Wgmma& form, char* registers, const u64* operands) {
    if (memory_.warp >= warps_in_groups_) Throw(0, "wgmma needs all 128 threads of its warpgroup");
    const Staging& staged = memory_.staged;
    const u32 groups = form.columns / 8;
    const auto row = [&](u32 index) { return reinterpret_cast<u32*>(registers + operands[index]); };
    if (ProductsInFlight* products = in_flight()) HoldRegisters(*products, form, operands);

    const u32* a[4];
    if (!form.a_in_registers) {
      Gather(reinterpret_cast<const u64*>(staged.data), form.transposes_a, memory_.warp % 4 * 2, 2,
             a_);
    }
    for (u32 i = 0; i < 4; i++) a[i] = form.a_in_registers ? row(4 * groups + i) : a_[i % 2][i / 2];
    Gather(staged.addresses, form.transposes_b, 0, groups, b_);
    const bool accumulates = Uniform(staged.rows[0], "scale-d");

    const auto apply = [&](const auto& product) {
      for (u32 i = 0; i < groups; i++) {
        const u32* const b[] = {b_[i][0], b_[i][1]};
        u32* const d[] = {row(4 * i), row(4 * i + 1), row(4 * i + 2), row(4 * i + 3)};
        product.Apply(b, accumulates ? d : nullptr, d);
      }
      return groups * product.operations();
    };
    u32 operations;
    if (form.factor == Factor::kBytes) {
      operations = apply(ByteProduct(form.bytes, 2, 2, a));
      memory_.counts.integer_tensor_operations += operations;
    } else {
      operations = WithFactor(form.factor, [&](auto factor) {
        return apply(FragmentProduct<factor, 2>(a, form.negated));
      });
    }
    memory_.counts.tensor_operations += operations;
    memory_.counts.wgmma_operations += operations;
    // The four warps share one reading of B.
    const u32 own_groups = (groups + memory_.warp % 4) / 4 + (form.a_in_registers ? 0 : 2);
    memory_.CountCoreMatrices(2 * own_groups);
  }

 private:
  static constexpr u32 kMostGroups = 256 / 8;

  template <class T>
  static T Uniform(const T* values, const char* name) {
    if (const u32 others = LanesWhere([&](u32 lane) { return values[lane] != values[0]; })) {
      Throw(FirstLane(others), "the %s of a wgmma differs between threads", name);
    }
    return values[0];
  }

  static void HoldRegisters(ProductsInFlight& products, const Wgmma& form, const u64* operands) {
    const u32 sums = form.columns / 2;
    products.Start();
    for (u32 i = 0; form.a_in_registers && i < 4; i++) products.HoldFactor(operands[sums + i]);
    for (u32 i = 0; i < sums; i++) products.HoldSum(operands[i]);
  }

  // Reads groups of 8 rows or columns into the registers that `mma` would take them from.
  void Gather(const u64* descriptors, bool transposed, u32 first, u32 groups, Row (*fragments)[2]) {
    const u64 bits = Uniform(descriptors, "descriptor");
    if (MatrixDescriptor::BaseOffset(bits)) Throw(0, "unknown use of a descriptor's base offset");
    const MatrixDescriptor descriptor(bits, transposed);
    u32 lines[kMostGroups * 16];
    for (u32 i = 0; i < 2 * groups; i++) descriptor.Lines(first + i / 2, i % 2, lines + 8 * i);
    memory_.ReadLines(descriptor.start(), lines, 16 * groups, fragments[0][0]);
    if (ProductsInFlight* products = in_flight()) {
      products->HoldDescriptor(bits);
      products->HoldLines(lines, 16 * groups);
    }
    for (u32 i = 0; transposed && i < 2 * groups; i++) TransposeHalves(fragments[i / 2][i % 2]);
  }

  BlockMemory& memory_;
  u32 warps_in_groups_ = 0;
  std::deque<ProductsInFlight> in_flight_;
  alignas(64) Row a_[2][2], b_[kMostGroups][2];
};
