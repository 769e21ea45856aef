//! The loop of a tile with AVX2.

use super::super::layout::{AVX2, BAND_HEADER};
use crate::cpu::gemm::tile::Band;

/// The loop needs all 16 registers, of which ten hold the sums. The offsets are in bytes: a line of the band
/// has 160, and a row of the panel 64.
pub unsafe fn add_terms(tile: &Band<f32>, band: *const f32, sums: *mut f32) {
    const { assert!(AVX2.band_line() == 40 && AVX2.panel_cols == 16) };
    let mut cursor = tile.next_b.cursor();
    // Each row is its offset in a line of the band, and the registers of its two sums.
    macro_rules! for_rows {
        ($([$row:literal $left:literal $right:literal])+) => {
            std::arch::asm!(
                $(zero!($left $right),)+
                // A line of the band is two steps, whose excess has opposite signs.
                ".p2align 5",
                "2:",
                two_terms!("vaddps" 0 [0 32] $([$row $left $right])+),
                // A request of the lookahead. The rows of `b` are so short that a branch would be mispredicted.
                "prefetcht1 [{next}]",
                "add {next}, {step}",
                "cmp {next}, {row_end}",
                "lea {moved}, [{next} + {gap}]",
                "cmovae {next}, {moved}",
                "lea {moved}, [{row_end} + {pitch}]",
                "cmovae {row_end}, {moved}",
                two_terms!("vaddps" 8 [160 128] $([$row $right $left])+),
                two_terms!("vsubps" 16 [256 288] $([$row $left $right])+),
                two_terms!("vsubps" 24 [416 384] $([$row $right $left])+),
                "add {a}, 160",
                "add {b}, 512",
                "dec {lines}",
                "jnz 2b",
                "jmp 6f",
                // The terms after the last chunk.
                "4:",
                term!($([$row $left $right])+),
                "add {b}, 64",
                "add {a}, 4",
                "test {a:l}, 31",
                "jnz 6f",
                "add {a}, 160 - 32",
                "6:",
                "dec {rest}",
                "jns 4b",
                $(store!($row $left $right),)+
                a = inout(reg) band.add(BAND_HEADER) => _,
                b = inout(reg) tile.b.add(2 * AVX2.panel_cols) => _,
                lines = inout(reg) tile.depth / AVX2.chunk * (AVX2.chunk / AVX2.lanes) => _,
                rest = inout(reg) tile.depth % AVX2.chunk => _,
                sums = in(reg) sums,
                moved = out(reg) _,
                next = inout(reg) cursor.next,
                row_end = inout(reg) cursor.row_end,
                step = in(reg) cursor.step,
                gap = in(reg) cursor.gap,
                pitch = in(reg) cursor.pitch,
                out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _, out("ymm4") _,
                out("ymm5") _, out("ymm6") _, out("ymm7") _, out("ymm8") _, out("ymm9") _,
                out("ymm10") _, out("ymm11") _, out("ymm12") _, out("ymm13") _, out("ymm14") _,
                out("ymm15") _,
                options(nostack),
            )
        };
    }
    macro_rules! zero {
        ($($sum:literal)+) => { concat!($("vxorps ymm", $sum, ", ymm", $sum, ", ymm", $sum, "\n",)+) };
    }
    // One vector of columns takes the terms as a pair, and the other in the ordinary way.
    macro_rules! two_terms {
        ($add:literal $a:literal [$b_paired:literal $b_plain:literal]
            $([$row:literal $paired:literal $plain:literal])+) => {
            concat!(
                "vmovaps ymm10, [{b} + ", $b_plain, "]\n",
                "vmovaps ymm11, [{b} + ", $b_plain, " + 64]\n",
                "vmovaps ymm12, [{b} + ", $b_paired, " + 64]\n",
                "vmovaps ymm13, [{b} + ", $b_paired, "]\n",
                $(
                    "vbroadcastss ymm14, dword ptr [{a} + ", $a, " + ", $row, "]\n",
                    "vfmadd231ps ymm", $plain, ", ymm14, ymm10\n",
                    $add, " ymm14, ymm14, ymm12\n",
                    "vbroadcastss ymm15, dword ptr [{a} + ", $a, " + ", $row, " + 4]\n",
                    "vfmadd231ps ymm", $plain, ", ymm15, ymm11\n",
                    $add, " ymm15, ymm13, ymm15\n",
                    "vfmadd231ps ymm", $paired, ", ymm14, ymm15\n",
                )+
            )
        };
    }
    macro_rules! term {
        ($([$row:literal $left:literal $right:literal])+) => {
            concat!(
                "vmovaps ymm12, [{b}]\n",
                "vmovaps ymm13, [{b} + 32]\n",
                $(
                    "vbroadcastss ymm14, dword ptr [{a} + ", $row, "]\n",
                    "vfmadd231ps ymm", $left, ", ymm14, ymm12\n",
                    "vfmadd231ps ymm", $right, ", ymm14, ymm13\n",
                )+
            )
        };
    }
    macro_rules! store {
        ($row:literal $left:literal $right:literal) => {
            concat! {
                "vmovups [{sums} + 2 * ", $row, "], ymm", $left, "\n",
                "vmovups [{sums} + 2 * ", $row, " + 32], ymm", $right, "\n",
            }
        };
    }
    // SAFETY: the caller vouches for the band and the panel, which both start a cache line. Fewer rows
    // would be hardly any quicker, because each sum would wait for itself.
    unsafe { for_rows!([0 0 1] [32 2 3] [64 4 5] [96 6 7] [128 8 9]) }
    tile.next_b.resume_after(cursor);
}
