//! Intel's Advanced Matrix Extensions (AMX), and the vector instructions that arrange their operands.
//!
//! A tile register holds 16 lines of 64 bytes. One instruction multiplies two tiles of bf16, and adds
//! the result to a tile of 16 x 16 f32. Like AVX512-BF16, it treats subnormal numbers as zero.
//!
//! The functions on vectors must run within [`super::bf16::enter`].

#[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
pub use self::native::*;
#[cfg(not(all(target_arch = "x86_64", not(feature = "avx512-twin"))))]
pub use self::twin::*;

/// The rows and the columns of a block of sums, which is four tiles, and the terms of one step.
pub const SIDE: usize = 32;
/// The 32-bit words of a line, and the lines of a tile.
pub const LINE: usize = 16;
pub const TILE: usize = LINE * LINE;

/// One factor of a step: two tiles, one after the other. A line of a left tile holds the 32 terms of a
/// row. A line of a right tile holds two neighbouring terms of each of 16 columns.
#[derive(Clone, Copy)]
pub struct TilePair {
    pub first: *const f32,
    /// Whether it is not needed again soon, and so should not displace the other factor from the cache.
    pub is_streamed: bool,
}

#[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
mod native {
    use std::arch::asm;
    use std::arch::x86_64::*;
    use std::io;
    use std::mem::transmute_copy as cast;

    use once_cell::race::OnceBool;

    use super::{LINE, SIDE, TILE, TilePair};
    use crate::base::log::{Level, log};
    use crate::cpu::simd::bf16::Pairs;

    /// The caller has checked that the processor has AVX-512. Only Linux has been tested.
    pub fn is_present() -> bool {
        // These are the bits of AMX-BF16 and AMX-TILE. Rust's own detection of them is not stable yet.
        const FEATURES: u32 = 1 << 22 | 1 << 24;
        cfg!(target_os = "linux")
            && is_x86_feature_detected!("avx512bf16")
            && __cpuid_count(7, 0).edx & FEATURES == FEATURES
    }

    /// Asks Linux for the tile registers, once for the process. From then on it refuses signal stacks
    /// that are too small to save them, so this is left until the first product that needs them.
    pub fn is_permitted() -> bool {
        // It never blocks, so a fork in the middle of it does no harm.
        static IS_PERMITTED: OnceBool = OnceBool::new();
        IS_PERMITTED.get_or_init(|| {
            let outcome = request_permission();
            if let Err(error) = &outcome {
                let consequence = "so matrix products use AVX-512 and are slower";
                log(Level::Warning, format_args!("the system refused AMX, {consequence}: {error}"));
            }
            outcome.is_ok()
        })
    }

    #[cfg(target_os = "linux")]
    fn request_permission() -> io::Result<()> {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: this request takes no pointer.
        match unsafe {
            libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn request_permission() -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The operand of `ldtilecfg`.
    #[repr(C, align(64))]
    struct Configuration {
        palette: u8,
        reserved: [u8; 15],
        line_bytes: [u16; 16],
        lines: [u8; 16],
    }

    static WHOLE_TILES: Configuration = Configuration {
        palette: 1,
        reserved: [0; 15],
        line_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
        lines: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
    };

    /// This thread's tile registers. Numbers 0 to 3 hold the sums, 4 and 5 the left factor, and 6 and 7
    /// the right one. The compiler never uses them itself, so they keep their values between methods.
    pub struct Tiles(());

    macro_rules! load_factor {
        ($register:literal, $factor:expr, $offset:expr) => {{
            let address = $factor.first.add($offset);
            match $factor.is_streamed {
                true => asm!(concat!("tileloaddt1 ", $register, ", [{} + {}]"), in(reg) address, in(reg) 4 * LINE, options(nostack, readonly, preserves_flags)),
                false => asm!(concat!("tileloadd ", $register, ", [{} + {}]"), in(reg) address, in(reg) 4 * LINE, options(nostack, readonly, preserves_flags)),
            }
        }};
    }

    macro_rules! on_registers {
        ($($instruction:literal),+) => { asm!($($instruction),+, options(nostack, nomem, preserves_flags)) };
    }

    impl Tiles {
        /// # Safety
        /// [`crate::cpu::simd::Simd::has_amx`] holds, and the thread has no other `Tiles`.
        #[inline(always)]
        pub unsafe fn new() -> Self {
            // SAFETY: the caller vouches for the instruction, and the configuration is a valid one.
            unsafe {
                asm!("ldtilecfg [{}]", in(reg) &raw const WHOLE_TILES, options(nostack, readonly, preserves_flags));
            }
            Self(())
        }

        #[inline(always)]
        pub fn clear(&mut self) {
            // SAFETY: the registers are configured.
            unsafe {
                on_registers!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3")
            }
        }

        /// # Safety
        /// A block of sums, row after row, is writable at the address.
        #[inline(always)]
        pub unsafe fn store(&mut self, sums: *mut f32) {
            // SAFETY: the caller vouches for the block.
            unsafe {
                asm!(
                    "tilestored [{0} + {1}], tmm0",
                    "tilestored [{0} + {1} + 64], tmm1",
                    "tilestored [{0} + {1} + 2048], tmm2",
                    "tilestored [{0} + {1} + 2112], tmm3",
                    in(reg) sums, in(reg) 4 * SIDE, options(nostack, preserves_flags)
                );
            }
        }

        /// Adds a step's products to the sums of the first `rows` rows, and perhaps to those of others.
        ///
        /// # Safety
        /// The tiles of both factors are readable.
        #[inline(always)]
        pub unsafe fn add_products(&mut self, left: TilePair, right: TilePair, rows: usize) {
            // SAFETY: the caller vouches for the factors.
            unsafe {
                load_factor!("tmm6", right, 0);
                load_factor!("tmm4", left, 0);
                on_registers!("tdpbf16ps tmm0, tmm4, tmm6");
                load_factor!("tmm7", right, TILE);
                on_registers!("tdpbf16ps tmm1, tmm4, tmm7");
                if rows > LINE {
                    load_factor!("tmm5", left, TILE);
                    on_registers!("tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7");
                }
            }
        }

        /// The same for factors of three pieces each, which follow one another. It adds the products
        /// of the first piece with all three, and of the second with the first two. It calls `between`
        /// after each of the six.
        ///
        /// # Safety
        /// The tiles of all pieces are readable.
        #[inline(always)]
        pub unsafe fn add_split_products(
            &mut self,
            factors: [*const f32; 2],
            rows: usize,
            mut between: impl FnMut(),
        ) {
            // Strips of three pieces rarely fit the first-level cache.
            let [left, right] = factors.map(|first| TilePair { first, is_streamed: true });
            let is_tall = rows > LINE;
            macro_rules! with_left {
                ($piece:literal) => {
                    load_factor!("tmm4", left, 2 * $piece * TILE);
                    on_registers!("tdpbf16ps tmm0, tmm4, tmm6", "tdpbf16ps tmm1, tmm4, tmm7");
                    if is_tall {
                        load_factor!("tmm5", left, (2 * $piece + 1) * TILE);
                        on_registers!("tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7");
                    }
                };
            }
            macro_rules! with_right {
                ($piece:literal) => {
                    load_factor!("tmm6", right, 2 * $piece * TILE);
                    on_registers!("tdpbf16ps tmm0, tmm4, tmm6");
                    if is_tall {
                        on_registers!("tdpbf16ps tmm2, tmm5, tmm6");
                    }
                    load_factor!("tmm7", right, (2 * $piece + 1) * TILE);
                    on_registers!("tdpbf16ps tmm1, tmm4, tmm7");
                    if is_tall {
                        on_registers!("tdpbf16ps tmm3, tmm5, tmm7");
                    }
                };
            }
            // SAFETY: the caller vouches for the factors.
            unsafe {
                // In this order, each product after the first loads only one of its factors.
                self.add_products(
                    TilePair { first: left.first.add(4 * TILE), ..left },
                    right,
                    rows,
                );
                between();
                with_left!(1);
                between();
                with_left!(0);
                between();
                with_right!(2);
                between();
                with_right!(1);
                between();
                with_left!(1);
                between();
            }
        }
    }

    /// The host gets its thread back without tiles, which the system would save at every switch.
    impl Drop for Tiles {
        fn drop(&mut self) {
            // SAFETY: the registers are configured.
            unsafe { on_registers!("tilerelease") }
        }
    }

    #[inline(always)]
    fn first_halves(count: usize) -> u32 {
        ((1u64 << count) - 1) as u32
    }

    /// Loads at most 32 bf16, and fills the line up with zeros.
    #[inline(always)]
    pub unsafe fn load_halves(address: *const u16, count: usize) -> Pairs {
        // SAFETY: the caller vouches for the elements in the mask.
        unsafe { cast(&_mm512_maskz_loadu_epi16(first_halves(count), address.cast())) }
    }

    #[inline(always)]
    pub unsafe fn store_halves(line: Pairs, address: *mut u16, count: usize) {
        // SAFETY: as above.
        unsafe { _mm512_mask_storeu_epi16(address.cast(), first_halves(count), cast(&line)) }
    }

    /// Replaces those of a line's bf16 that are in the mask. The others need not exist in memory.
    #[inline(always)]
    pub unsafe fn merge_halves(line: Pairs, address: *const u16, mask: u32) -> Pairs {
        // SAFETY: as above.
        unsafe { cast(&_mm512_mask_loadu_epi16(cast(&line), mask, address.cast())) }
    }

    /// Pairs up the 32 bf16 of two lines. With zeros as the first line, this widens the second to f32.
    #[inline(always)]
    pub unsafe fn interleave(first: Pairs, second: Pairs) -> [Pairs; 2] {
        const ORDER: [[u32; LINE]; 2] = {
            let (mut order, mut index) = ([[0; LINE]; 2], 0);
            while index < SIDE {
                order[index / LINE][index % LINE] = (index | (SIDE + index) << 16) as u32;
                index += 1;
            }
            order
        };
        // SAFETY: all of these are vectors of 64 bytes.
        unsafe {
            let (first, second) = (cast(&first), cast(&second));
            cast(&[
                _mm512_permutex2var_epi16(first, cast(&ORDER[0]), second),
                _mm512_permutex2var_epi16(first, cast(&ORDER[1]), second),
            ])
        }
    }

    /// Splits floats into three bf16 each, the largest first, and pairs up those of the two vectors.
    /// The first piece is cut off, so that it cannot overflow, and the second is rounded.
    #[inline(always)]
    pub unsafe fn split(lower: Pairs, upper: Pairs) -> [Pairs; 3] {
        // SAFETY: all of these are vectors of 64 bytes.
        unsafe {
            let top = _mm512_set1_epi32(-1 << 16);
            let mut pieces: [[__m512i; 3]; 2] = [[cast(&lower); 3], [cast(&upper); 3]];
            for [whole, second, third] in &mut pieces {
                let [value, first]: [__m512; 2] = cast(&[*whole, _mm512_and_si512(*whole, top)]);
                // An infinity would otherwise leave NaN as its rest.
                let rest = _mm512_maskz_sub_ps(_mm512_cmpneq_ps_mask(value, first), value, first);
                *second =
                    _mm512_and_si512(_mm512_add_epi32(cast(&rest), _mm512_set1_epi32(0x8000)), top);
                *third = cast(&_mm512_sub_ps(rest, cast(second)));
            }
            let mut pairs = pieces[1];
            for (pair, lower) in pairs.iter_mut().zip(pieces[0]) {
                // This takes the bits in the mask from its second operand, and the others from the third.
                *pair =
                    _mm512_ternarylogic_epi32::<0xCA>(top, *pair, _mm512_srli_epi32::<16>(lower));
            }
            cast(&pairs)
        }
    }
}

/// The same in scalar code, so that the kernels can be tested on any processor. Only the order in
/// which a step adds its terms may differ.
#[cfg(not(all(target_arch = "x86_64", not(feature = "avx512-twin"))))]
mod twin {
    use std::array::from_fn;
    use std::mem::transmute_copy as cast;

    use super::{LINE, SIDE, TILE, TilePair};
    use crate::cpu::simd::bf16::{Pairs, flushed};

    pub fn is_present() -> bool {
        cfg!(feature = "avx512-twin")
    }

    pub fn is_permitted() -> bool {
        is_present()
    }

    pub struct Tiles([[f32; SIDE]; SIDE]);

    impl Tiles {
        pub unsafe fn new() -> Self {
            Self([[0.0; SIDE]; SIDE])
        }

        pub fn clear(&mut self) {
            self.0 = [[0.0; SIDE]; SIDE];
        }

        pub unsafe fn store(&mut self, sums: *mut f32) {
            // SAFETY: the caller vouches for the block.
            unsafe { *sums.cast() = self.0 };
        }

        pub unsafe fn add_products(&mut self, left: TilePair, right: TilePair, rows: usize) {
            let [left, right] = [left, right].map(|TilePair { first, is_streamed: _is_a_hint }| {
                // SAFETY: the caller vouches for the factors.
                let halves = unsafe { &*first.cast::<[u16; 4 * TILE]>() };
                halves.map(|half| flushed(f32::from_bits(u32::from(half) << 16)))
            });
            for (sums, terms) in self.0[..rows].iter_mut().zip(left.chunks(SIDE)) {
                for (col, sum) in sums.iter_mut().enumerate() {
                    let column = &right[col / LINE * 2 * TILE + col % LINE * 2..];
                    let product = |term: usize| terms[term] * column[term / 2 * SIDE + term % 2];
                    *sum = flushed(*sum + (0..SIDE).map(product).sum::<f32>());
                }
            }
        }

        pub unsafe fn add_split_products(
            &mut self,
            factors: [*const f32; 2],
            rows: usize,
            mut between: impl FnMut(),
        ) {
            let [left, right] = factors;
            let piece = |first: *const f32, index: usize| TilePair {
                first: first.wrapping_add(2 * index * TILE),
                is_streamed: true,
            };
            for [of_left, of_right] in [[2, 0], [1, 0], [0, 0], [0, 2], [0, 1], [1, 1]] {
                // SAFETY: the caller vouches for the pieces.
                unsafe { self.add_products(piece(left, of_left), piece(right, of_right), rows) };
                between();
            }
        }
    }

    pub unsafe fn load_halves(address: *const u16, count: usize) -> Pairs {
        let mut halves = [0u16; SIDE];
        // SAFETY: the caller vouches for the elements, and a vector is exactly 32 of them.
        unsafe {
            address.copy_to(halves[..count].as_mut_ptr(), count);
            cast(&halves)
        }
    }

    pub unsafe fn store_halves(line: Pairs, address: *mut u16, count: usize) {
        // SAFETY: as above.
        unsafe { address.copy_from(cast::<_, [u16; SIDE]>(&line)[..count].as_ptr(), count) }
    }

    pub unsafe fn merge_halves(line: Pairs, address: *const u16, mask: u32) -> Pairs {
        // SAFETY: as above, for the elements in the mask.
        unsafe {
            let mut halves: [u16; SIDE] = cast(&line);
            for index in (0..SIDE).filter(|index| mask >> index & 1 == 1) {
                halves[index] = *address.wrapping_add(index);
            }
            cast(&halves)
        }
    }

    pub unsafe fn interleave(first: Pairs, second: Pairs) -> [Pairs; 2] {
        // SAFETY: a vector is exactly 32 halves.
        unsafe {
            let lines: [[u16; SIDE]; 2] = cast(&[first, second]);
            cast(&from_fn::<u16, { 2 * SIDE }, _>(|index| lines[index % 2][index / 2]))
        }
    }

    pub unsafe fn split(lower: Pairs, upper: Pairs) -> [Pairs; 3] {
        let pieces = |value: f32| {
            let first = f32::from_bits(value.to_bits() & 0xFFFF_0000);
            let rest = if value == first { 0.0 } else { value - first };
            let second = f32::from_bits(rest.to_bits().wrapping_add(0x8000) & 0xFFFF_0000);
            [first, second, rest - second].map(|piece| piece.to_bits() >> 16)
        };
        // SAFETY: a vector is exactly its lanes.
        unsafe {
            let [lower, upper] =
                cast::<_, [[f32; LINE]; 2]>(&[lower, upper]).map(|own| own.map(pieces));
            from_fn(|piece| {
                cast(&from_fn::<u32, LINE, _>(|lane| lower[lane][piece] | upper[lane][piece] << 16))
            })
        }
    }
}
