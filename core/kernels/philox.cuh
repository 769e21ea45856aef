// Philox4x32-10 (Salmon et al. 2011).
struct Stream {
    u32 key[2];
    u64 item;
    const u64 *item_offset;

    DEVICE u64 draw(u64 index) const {
        const u64 stream = item + (item_offset ? *item_offset : 0);
        u32 w0 = u32(index), w1 = u32(index >> 32), w2 = u32(stream), w3 = u32(stream >> 32);
        UNROLL for (u32 round = 0; round < 10; round++) {
            const u64 p0 = u64(w0) * 0xD2511F53u, p1 = u64(w2) * 0xCD9E8D57u;
            w0 = u32(p1 >> 32) ^ w1 ^ (key[0] + round * 0x9E3779B9u);
            w2 = u32(p0 >> 32) ^ w3 ^ (key[1] + round * 0xBB67AE85u);
            w1 = u32(p1);
            w3 = u32(p0);
        }
        return u64(w0) << 32 | w1;
    }
};
