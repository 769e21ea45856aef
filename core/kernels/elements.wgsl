// Copy, fill and Philox on any strides, a thread for each element. Memory comes in words, so threads
// that share one write their parts of it atomically.

const GROUP = 256u;

struct Arguments {
    shape: array<u32, 8>,
    src_strides: array<u32, 8>,
    dst_strides: array<u32, 8>,
    starts: vec2u,
    value: vec2u,
    item: vec2u,
    key: vec2u,
    rank: u32,
    count: u32,
    size: u32,
}

@group(0) @binding(0) var<storage, read> a: Arguments;
@group(0) @binding(1) var<storage, read_write> dst: array<atomic<u32>>;
@group(0) @binding(2) var<storage, read> src: array<u32>;

struct Thread {
    @builtin(global_invocation_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
}

fn number(thread: Thread) -> u32 {
    return thread.id.y * thread.groups.x * GROUP + thread.id.x;
}

// An element's position in the source and in the destination.
fn positions(element: u32) -> vec2u {
    var at = a.starts;
    var rest = element;
    for (var axis = a.rank; axis > 0u; axis--) {
        at += rest % a.shape[axis - 1u] * vec2u(a.src_strides[axis - 1u], a.dst_strides[axis - 1u]);
        rest /= a.shape[axis - 1u];
    }
    return at;
}

fn store(position: u32, bits: vec2u) {
    let byte = position * a.size;
    if a.size < 4u {
        let shift = byte % 4u * 8u;
        let mask = ((1u << (a.size * 8u)) - 1u) << shift;
        atomicAnd(&dst[byte / 4u], ~mask);
        atomicOr(&dst[byte / 4u], (bits.x << shift) & mask);
        return;
    }
    atomicStore(&dst[byte / 4u], bits.x);
    if a.size == 8u { atomicStore(&dst[byte / 4u + 1u], bits.y); }
}

@compute @workgroup_size(GROUP)
fn copy(thread: Thread) {
    if number(thread) >= a.count { return; }
    let at = positions(number(thread));
    let byte = at.x * a.size;
    store(at.y, vec2u(src[byte / 4u] >> (byte % 4u * 8u), src[byte / 4u + a.size / 8u]));
}

@compute @workgroup_size(GROUP)
fn fill(thread: Thread) {
    if number(thread) < a.count { store(positions(number(thread)).y, a.value); }
}

// The upper half of a product of 64 bits.
fn upper_product(x: u32, y: u32) -> u32 {
    let low = vec2u(x, y) & vec2u(0xFFFFu);
    let high = vec2u(x, y) >> vec2u(16u);
    let first = high.x * low.y + ((low.x * low.y) >> 16u);
    let second = low.x * high.y + (first & 0xFFFFu);
    return high.x * high.y + (first >> 16u) + (second >> 16u);
}

@compute @workgroup_size(GROUP)
fn draw(thread: Thread) {
    if number(thread) >= a.count { return; }
    let at = positions(number(thread));
    let low = a.value.x + at.x;
    var words = vec4u(low, a.value.y + u32(low < at.x), a.item);
    var key = a.key;
    for (var turn = 0; turn < 10; turn++) {
        words = vec4u(
            upper_product(0xCD9E8D57u, words.z) ^ words.y ^ key.x, 0xCD9E8D57u * words.z,
            upper_product(0xD2511F53u, words.x) ^ words.w ^ key.y, 0xD2511F53u * words.x);
        key += vec2u(0x9E3779B9u, 0xBB67AE85u);
    }
    store(at.y, words.yx);
}
