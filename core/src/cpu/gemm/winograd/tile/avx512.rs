//! The loop of a tile with AVX-512.

use super::super::layout::{AVX512, BAND_HEADER};
use crate::cpu::gemm::tile::Band;

/// One request of a tile's lookahead, in assembly.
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

/// The loop needs all 32 registers, and the compiler would spill some of them. The offsets are in bytes:
/// a line of the band has 384, and a row of the panel 256.
pub unsafe fn add_terms(tile: &Band<f32>, band: *const f32, ahead: usize, sums: *mut f32) {
    const { assert!(AVX512.band_line() == 96 && AVX512.panel_cols == 64) };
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
                a = inout(reg) band.add(BAND_HEADER) => _,
                b = inout(reg) tile.b.add(2 * AVX512.panel_cols) => _,
                next_a = inout(reg) band.wrapping_add(ahead) => _,
                chunks = inout(reg) tile.depth / AVX512.chunk => _,
                rest = inout(reg) tile.depth % AVX512.chunk => _,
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
