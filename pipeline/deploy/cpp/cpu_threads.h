// The thread pool that a CPU library brings with it. A part of model.cc.

#pragma once

#include <memory>

#include "archive.h"
#include "libraries.h"

namespace tvmp {

class ThreadPool {
 public:
  // The libraries of one artifact have the same code for a pool, so each can use a `sibling`'s.
  ThreadPool(const Archive& archive, const ModelLibrary& library, int threads,
             const ThreadPool* sibling) {
    const auto symbol = [&](const char* name) {
      if (void* found = dlsym(library.symbols, name)) return found;
      archive.RefuseAsDamaged(std::string("its library lacks ") + name);
    };
    const auto create = reinterpret_cast<void* (*)(int)>(symbol("tvmp_pool_create"));
    const auto destroy = reinterpret_cast<void (*)(void*)>(symbol("tvmp_pool_destroy"));
    use_ = reinterpret_cast<void (*)(void*)>(symbol("tvmp_pool_use"));
    pool_ = sibling ? sibling->pool_ : std::shared_ptr<void>(create(threads), destroy);
  }

  // The calling thread's kernels run on the pool for as long as this lives.
  class InUse {
   public:
    explicit InUse(const ThreadPool& pool) : use_(pool.use_) { use_(pool.pool_.get()); }
    InUse(const InUse&) = delete;
    ~InUse() { use_(nullptr); }

   private:
    void (*use_)(void*);
  };

 private:
  std::shared_ptr<void> pool_;
  void (*use_)(void*);
};

}  // namespace tvmp
