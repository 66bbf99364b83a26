// What stands in for the C++ runtime, so that the library links only libc.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>

namespace assay {

using Size = int64_t;
using Half = uint16_t;      // the bits of an fp16 number
using Error = const char *; // a message, or null

constexpr Size kLine = 64; // bytes

constexpr Size divided_up(Size n, Size by) { return (n + by - 1) / by; }
constexpr Size rounded_up(Size n, Size to) { return divided_up(n, to) * to; }
constexpr Size least(Size a, Size b) { return a < b ? a : b; }
constexpr Size most(Size a, Size b) { return a < b ? b : a; }

// An array whose values are not initialized.
template <class T> class Buffer {
  public:
    Buffer() = default;
    Buffer(const Buffer &) = delete;
    Buffer &operator=(const Buffer &) = delete;
    ~Buffer() { std::free(data_); }

    [[nodiscard]] Error allocate(Size count) {
        std::free(data_);
        const Size bytes = rounded_up(most(count, 1) * static_cast<Size>(sizeof(T)), kLine);
        data_ = static_cast<T *>(std::aligned_alloc(kLine, bytes));
        size_ = data_ ? count : 0;
        return data_ ? nullptr : "there is not enough memory. Use a smaller batch.";
    }

    Size size() const { return size_; }
    T *begin() const { return data_; }
    T *end() const { return data_ + size_; }
    T &operator[](Size index) const { return data_[index]; }

  private:
    T *data_ = nullptr;
    Size size_ = 0;
};

} // namespace assay
