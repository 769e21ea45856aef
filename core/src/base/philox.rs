//! The counter-based generator behind all randomness (Philox4x32-10; Salmon et al. 2011).

/// The stages that the library draws from. Those below 2^31 are left to the caller.
pub mod stage {
    pub const INITIALIZATION: u32 = 0x8000_0000;
    pub const SHUFFLE: u32 = 0x8000_0001;
    pub const SAMPLING: u32 = 0x8000_0002;
    pub const BATCH_SHUFFLE: u32 = 0x8000_0003;
    pub const SMOOTH_GRAD: u32 = 0x8000_0010;
    /// A layer with dropout adds its node number.
    pub const DROPOUT: u32 = 0x9000_0000;
}

const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// An endless sequence of 64-bit draws, any of which can be computed on its own.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub key: [u32; 2],
    pub item: u64,
}

impl Stream {
    pub fn new(seed: u64, stage: u32, item: u64) -> Self {
        let low = split_mix(seed ^ (u64::from(stage) << 32));
        let high = split_mix(seed.wrapping_add(u64::from(stage)));
        Self { key: [low as u32, (high >> 32) as u32], item }
    }

    #[inline(always)]
    pub fn draw(&self, index: u64) -> u64 {
        let item = self.item;
        let counter = [index as u32, (index >> 32) as u32, item as u32, (item >> 32) as u32];
        let [high, low, ..] = block(counter, self.key);
        (u64::from(high) << 32) | u64::from(low)
    }

    /// The position from 0 to `last` that a shuffle exchanges with `last`.
    #[inline(never)]
    pub fn exchange_for(&self, last: usize) -> usize {
        ((u128::from(self.draw(last as u64)) * (last as u128 + 1)) >> 64) as usize
    }
}

fn split_mix(state: u64) -> u64 {
    let mut z = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

#[inline(always)]
fn block(mut words: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = MULTIPLIERS[0] * u64::from(words[0]);
        let second = MULTIPLIERS[1] * u64::from(words[2]);
        words = [
            (second >> 32) as u32 ^ words[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    words
}
