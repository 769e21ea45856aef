//! The innermost kernel: a band of up to six rows times a panel of 64 columns.

use std::mem::MaybeUninit;

use super::layout::{BAND_LINE, CHUNK, LANES, Lanes, PANEL_COLS, Row, RowTerms, VECTORS, enter};
use crate::cpu::gemm::tile::{Band, TILE_ROWS};
use crate::cpu::simd::{Vector, prefetch_for_writing};

/// The requests that a tile makes of its lookahead in each chunk of the depth.
pub const CHUNK_REQUESTS: usize = LANES;

type Sums = [Row; TILE_ROWS];

/// Computes a tile from a scaled band in place of its `a`, and from a scaled panel as its `b`. It
/// prefetches the memory that lies `ahead` elements after the band.
///
/// # Safety
/// The pointers are valid for the tile's sizes, whose depth is at least a chunk. The processor has AVX-512.
pub unsafe fn multiply(tile: &Band<f32>, band: *const f32, ahead: usize) {
    for row in 0..tile.rows {
        for vector in 0..VECTORS {
            prefetch_for_writing(tile.c.from(row, (vector + 1) * LANES - 1).first);
        }
    }
    let mut sums = MaybeUninit::<Sums>::uninit();
    // SAFETY: the caller vouches for the tile, and `add_terms` writes the sums of its rows.
    unsafe {
        add_terms(tile, band, ahead, sums.as_mut_ptr());
        enter(
            #[inline(always)]
            || finish(tile, &*band.cast(), sums.as_ptr().cast()),
        );
    }
}

/// Takes the excess and the scales out of the sums, and writes `c`.
#[inline(always)]
unsafe fn finish(tile: &Band<f32>, terms: &RowTerms, sums: *const Row) {
    let Band { rows, b, alpha, beta, bias, c, .. } = *tile;
    // SAFETY: the caller vouches for the tile. A panel starts with its excess and its sizes.
    unsafe {
        let [excess, sizes] = b.cast::<[Row; 2]>().read();
        for row in 0..rows {
            let (mut sums, out) = (sums.add(row).read(), c.from(row, 0).first.cast::<Row>());
            let (own, size) = (Lanes::splat(terms.excess[row]), Lanes::splat(terms.size[row]));
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = (*sum - own - excess[index]) * sizes[index] * size * Lanes::splat(alpha);
            }
            if beta != 0.0 {
                for (sum, old) in sums.iter_mut().zip(out.read_unaligned()) {
                    *sum = old.mul_add(Lanes::splat(beta), *sum);
                }
            }
            if !bias.is_null() {
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum = *sum + Lanes::load(bias.add(index * LANES));
                }
            }
            out.write_unaligned(sums);
        }
    }
}

/// The scalar twin of the loop below.
#[cfg(not(all(target_arch = "x86_64", not(feature = "avx512-twin"))))]
unsafe fn add_terms(tile: &Band<f32>, band: *const f32, _ahead: usize, sums: *mut Sums) {
    let chunked = tile.depth / CHUNK * CHUNK;
    for (row, vector) in (0..tile.rows * VECTORS).map(|index| (index / VECTORS, index % VECTORS)) {
        // SAFETY: the caller vouches for the band and the panel.
        unsafe {
            let a = |term: usize| {
                let offset = term / LANES * BAND_LINE + row * LANES + term % LANES;
                Lanes::splat(band.add(LANES + offset).read())
            };
            let b = |step: usize| Lanes::load(tile.b.add((2 + step) * PANEL_COLS + vector * LANES));
            let mut sum = Lanes::of(0.0);
            for step in (0..chunked).step_by(3) {
                let term = step / CHUNK * CHUNK + step % CHUNK / 3;
                let ([a0, a1], [b0, b1]) = ([a(term), a(term + LANES)], [b(step), b(step + 1)]);
                sum = match term % 2 {
                    0 => (a0 + b1).mul_add(b0 + a1, sum),
                    _ => (a0 - b1).mul_add(b0 - a1, sum),
                };
                sum = a(term + 2 * LANES).mul_add(b(step + 2), sum);
            }
            (*sums)[row][vector] =
                (chunked..tile.depth).fold(sum, |sum, term| a(term).mul_add(b(term), sum));
        }
    }
    tile.next_b.resume_after(tile.next_b.cursor());
}

/// The loop needs all 32 registers, and the compiler would spill some of them. The offsets are in bytes:
/// a line of the band has 384, and a row of the panel 256.
#[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
unsafe fn add_terms(tile: &Band<f32>, band: *const f32, ahead: usize, sums: *mut Sums) {
    const { assert!(BAND_LINE == 96 && PANEL_COLS == 64) };
    let mut cursor = tile.next_b.cursor();
    // Each row is its offset in a line of the band, and the registers of its four sums.
    macro_rules! for_rows {
        ($([$row:literal $s0:literal $s1:literal $s2:literal $s3:literal])+) => {
            std::arch::asm!(
                $(zero!($s0 $s1 $s2 $s3),)+
                // A chunk. Each round takes two steps of three terms, whose excess has opposite signs.
                "2:",
                "mov {lanes:e}, 8",
                ".p2align 5",
                "3:",
                request!(),
                "prefetcht1 [{next_a}]",
                pairs!("vaddps" 0 0 $([$row $s0 $s1])+),
                pairs!("vaddps" 0 128 $([$row $s2 $s3])+),
                "prefetcht1 [{next_a} + 64]",
                terms!(768 512 $([$row $s0 $s1 $s2 $s3])+),
                request!(),
                pairs!("vsubps" 4 768 $([$row $s0 $s1])+),
                pairs!("vsubps" 4 896 $([$row $s2 $s3])+),
                "prefetcht1 [{next_a} + 128]",
                terms!(772 1280 $([$row $s0 $s1 $s2 $s3])+),
                "add {a}, 8",
                "add {b}, 1536",
                "add {next_a}, 144",
                "dec {lanes:e}",
                "jnz 3b",
                "add {a}, 1152 - 64",
                "dec {chunks}",
                "jnz 2b",
                "jmp 6f",
                // The terms after the last chunk.
                "4:",
                terms!(0 0 $([$row $s0 $s1 $s2 $s3])+),
                "add {b}, 256",
                "add {a}, 4",
                "test {a:l}, 63",
                "jnz 6f",
                "add {a}, 384 - 64",
                "6:",
                "dec {rest}",
                "jns 4b",
                $(store!($row $s0 $s1 $s2 $s3),)+
                a = inout(reg) band.add(LANES) => _,
                b = inout(reg) tile.b.add(2 * PANEL_COLS) => _,
                next_a = inout(reg) band.wrapping_add(ahead) => _,
                chunks = inout(reg) tile.depth / CHUNK => _,
                rest = inout(reg) tile.depth % CHUNK => _,
                lanes = out(reg) _,
                sums = in(reg) sums,
                next = inout(reg) cursor.next,
                row_end = inout(reg) cursor.row_end,
                step = in(reg) cursor.step,
                gap = in(reg) cursor.gap,
                pitch = in(reg) cursor.pitch,
                out("zmm0") _, out("zmm1") _, out("zmm2") _, out("zmm3") _, out("zmm4") _,
                out("zmm5") _, out("zmm6") _, out("zmm7") _, out("zmm8") _, out("zmm9") _,
                out("zmm10") _, out("zmm11") _, out("zmm12") _, out("zmm13") _, out("zmm14") _,
                out("zmm15") _, out("zmm16") _, out("zmm17") _, out("zmm18") _, out("zmm19") _,
                out("zmm20") _, out("zmm21") _, out("zmm22") _, out("zmm23") _, out("zmm24") _,
                out("zmm25") _, out("zmm26") _, out("zmm27") _, out("zmm28") _, out("zmm29") _,
                out("zmm30") _, out("zmm31") _,
                options(nostack),
            )
        };
    }
    macro_rules! zero {
        ($($sum:literal)+) => { concat!($("vpxord zmm", $sum, ", zmm", $sum, ", zmm", $sum, "\n",)+) };
    }
    macro_rules! request {
        () => {
            "prefetcht1 [{next}]
            add {next}, {step}
            cmp {next}, {row_end}
            jb 5f
            add {next}, {gap}
            add {row_end}, {pitch}
            5:"
        };
    }
    // Two terms for two vectors of columns. Beside the sums, the registers hold no more of `b`.
    macro_rules! pairs {
        ($add:literal $a:literal $b:literal $([$row:literal $left:literal $right:literal])+) => {
            concat!(
                "vmovaps zmm24, [{b} + ", $b, "]\n",
                "vmovaps zmm25, [{b} + ", $b, " + 256]\n",
                "vmovaps zmm26, [{b} + ", $b, " + 64]\n",
                "vmovaps zmm27, [{b} + ", $b, " + 320]\n",
                $(
                    "vbroadcastss zmm28, dword ptr [{a} + ", $a, " + ", $row, "]\n",
                    "vbroadcastss zmm29, dword ptr [{a} + ", $a, " + ", $row, " + 384]\n",
                    $add, " zmm30, zmm28, zmm25\n",
                    $add, " zmm31, zmm24, zmm29\n",
                    $add, " zmm28, zmm28, zmm27\n",
                    $add, " zmm29, zmm26, zmm29\n",
                    "vfmadd231ps zmm", $left, ", zmm30, zmm31\n",
                    "vfmadd231ps zmm", $right, ", zmm28, zmm29\n",
                )+
            )
        };
    }
    // One term for all columns.
    macro_rules! terms {
        ($a:literal $b:literal $([$row:literal $s0:literal $s1:literal $s2:literal $s3:literal])+) => {
            concat!(
                "vmovaps zmm24, [{b} + ", $b, "]\n",
                "vmovaps zmm25, [{b} + ", $b, " + 64]\n",
                "vmovaps zmm26, [{b} + ", $b, " + 128]\n",
                "vmovaps zmm27, [{b} + ", $b, " + 192]\n",
                $(
                    "vbroadcastss zmm28, dword ptr [{a} + ", $a, " + ", $row, "]\n",
                    "vfmadd231ps zmm", $s0, ", zmm28, zmm24\n",
                    "vfmadd231ps zmm", $s1, ", zmm28, zmm25\n",
                    "vfmadd231ps zmm", $s2, ", zmm28, zmm26\n",
                    "vfmadd231ps zmm", $s3, ", zmm28, zmm27\n",
                )+
            )
        };
    }
    macro_rules! store {
        ($row:literal $s0:literal $s1:literal $s2:literal $s3:literal) => {
            concat!(
                "vmovups [{sums} + 4 * ",
                $row,
                "], zmm",
                $s0,
                "\n",
                "vmovups [{sums} + 4 * ",
                $row,
                " + 64], zmm",
                $s1,
                "\n",
                "vmovups [{sums} + 4 * ",
                $row,
                " + 128], zmm",
                $s2,
                "\n",
                "vmovups [{sums} + 4 * ",
                $row,
                " + 192], zmm",
                $s3,
                "\n",
            )
        };
    }
    // SAFETY: the caller vouches for the band and the panel, which both start a cache line. A band
    // has an even number of rows.
    unsafe {
        match tile.rows {
            ..=2 => for_rows!([0 0 1 2 3] [64 4 5 6 7]),
            3..=4 => for_rows!([0 0 1 2 3] [64 4 5 6 7] [128 8 9 10 11] [192 12 13 14 15]),
            _ => for_rows!(
                [0 0 1 2 3] [64 4 5 6 7] [128 8 9 10 11] [192 12 13 14 15] [256 16 17 18 19] [320 20 21 22 23]
            ),
        }
    }
    tile.next_b.resume_after(cursor);
}
