// A few bytes from the host, which travel with the launch and so wait for nothing.
struct Put {
    u8 *destination;
    u64 count;
    u8 bytes[BLOCK];
};

KERNEL(put, Put) {
    if (threadIdx.x < a.count) a.destination[threadIdx.x] = a.bytes[threadIdx.x];
}
