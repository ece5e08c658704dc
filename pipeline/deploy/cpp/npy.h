// numpy's .npy files, for the example. Both functions throw tvmp::InputError.

#pragma once

#include "tvmp.h"

tvmp::Tensor ReadNpy(const std::string& path);

void WriteNpy(const std::string& path, const tvmp::Tensor& tensor);
