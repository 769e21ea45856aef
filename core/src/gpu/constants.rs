//! The arguments of a streaming kernel that become constants when it is compiled: dtypes, ops, and
//! whether operands are contiguous. Sizes and addresses never do, so few programs serve all shapes.

use std::fmt::Write;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::arguments::{Operand, PACK, Shape};
use crate::base::Dtype;

/// The arguments of a streaming kernel.
pub trait Streaming: Pod {
    fn name_constants(&self, constants: &mut Collector);
}

/// `kernels/prelude.cuh` describes the macros that these become.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Constants {
    pub pack: usize,
    words: SmallVec<[(u16, u64); 24]>,
    dtypes: u32,
    ops: u32,
}

impl Constants {
    /// For a kernel that computes in the type for `dtype`.
    pub fn of(arguments: &impl Streaming, dtype: Dtype) -> Self {
        let dtypes = 1 << dtype.computed() as u32;
        let mut collector = Collector {
            words: bytemuck::cast_slice(std::slice::from_ref(arguments)),
            constants: Self { pack: PACK, words: SmallVec::new(), dtypes, ops: 0 },
        };
        arguments.name_constants(&mut collector);
        collector.constants
    }

    /// Only the pack, on which the order of sums depends. The kernel is then slower, but has the same bits.
    pub fn general(&self) -> Self {
        Self { pack: self.pack, words: SmallVec::new(), dtypes: !0, ops: !0 }
    }

    /// The lines that go before the source of the family's kernel of that number.
    pub fn definitions(&self, kernel: usize) -> String {
        let Self { words, dtypes, ops, .. } = self;
        let mut text = String::new();
        if !words.is_empty() {
            text += "#define PX_FIXED_WORDS";
            words.iter().for_each(|(index, value)| _ = write!(text, " FIX({index}, {value:#x})"));
            text += "\n";
        }
        format!(
            "{text}#define PX_FIXED_KERNELS {:#x}\n\
             #define PX_FIXED_DTYPES {dtypes:#x}\n#define PX_FIXED_OPS {ops:#x}\n",
            1 << kernel
        )
    }
}

/// Takes references to fields of the arguments.
pub struct Collector<'a> {
    words: &'a [u64],
    constants: Constants,
}

impl Collector<'_> {
    /// Fixes the whole word in which the field lies.
    pub fn word<T>(&mut self, field: &T) {
        let index = (std::ptr::from_ref(field).addr() - self.words.as_ptr().addr()) / 8;
        self.constants.words.push((index as u16, self.words[index]));
    }

    /// Keeps the code for a dtype, by its number in the kernels.
    pub fn uses_dtype(&mut self, dtype: u32) {
        self.constants.dtypes |= 1 << dtype;
    }

    /// Keeps the code for a unary op or a reduction, by its number.
    pub fn uses_op(&mut self, op: u64) {
        self.constants.ops |= 1 << op;
    }

    pub fn uses_pack(&mut self, pack: usize) {
        self.constants.pack = pack;
    }

    /// Fixes the rank, and each operand's dtype and kind of access.
    pub fn frame(&mut self, shape: &Shape, operands: &[Operand]) {
        self.uses_pack(shape.pack());
        self.word(&shape.rank);
        for operand in operands {
            self.word(&operand.dtype);
            self.uses_dtype(operand.dtype);
        }
    }
}
