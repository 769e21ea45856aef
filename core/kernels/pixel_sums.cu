// Each channel's sum over each chunk of pixels: for a bias's gradient and for a global average.
struct PixelSums {
    Chunks chunks;
    // The output is (owners, channels, 1, chunks).
    Images x, out;
    f64 divisor;
};

KERNEL(sum_pixels, PixelSums) {
    a.chunks.for_each([&](const Chunk &chunk) {
        const Pack<T> sums = a.chunks.sum(
            chunk, [&](Pixel pixel) { return a.x.load(pixel, chunk.channel, chunk.count); });
        PACK_OF(shares, sums.at[i] / T(a.divisor));
        if (chunk.leads())
            a.out.store({chunk.owner, 0, chunk.number}, chunk.channel, chunk.count, shares);
    });
}
