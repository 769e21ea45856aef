// The header serves C++ as it is, and handles fit std::unique_ptr.

#include <pulsatrix.h>

#include <array>
#include <cstdio>
#include <memory>

#include "support/check.h"
#include "support/flags.h"

int main(int argc, char **argv) {
    px_device *opened = nullptr;
    CHECK(px_device_open(parse_device_flag(argc, argv), nullptr, &opened));
    const std::unique_ptr<px_device, decltype(&px_device_free)> device(opened, px_device_free);

    std::array<float, 3> values{1, 2, 3};
    const int64_t length = values.size();
    px_tensor x;
    CHECK(px_tensor_alloc(device.get(), PX_DTYPE_F32, 1, &length, &x));
    const std::unique_ptr<px_buffer, decltype(&px_buffer_free)> buffer(x.buffer, px_buffer_free);

    CHECK(px_tensor_write(&x, values.data(), sizeof values));
    CHECK(px_unary(device.get(), PX_UNARY_SQUARE, &x, &x));
    CHECK(px_tensor_read(&x, values.data(), sizeof values));
    EXPECT((values == std::array<float, 3>{1, 4, 9}));
    std::printf("Pulsatrix %s works from C++\n", px_version());
}
