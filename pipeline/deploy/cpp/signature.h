// The check that data fits a model's inputs.

#pragma once

#include "tvmp.h"

namespace tvmp {

// Throws InputError.
void CheckInputs(const std::vector<TensorSpec>& specs, const std::vector<TensorView>& inputs);

}  // namespace tvmp
