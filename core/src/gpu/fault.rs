//! The flag that kernels raise on a fault in the data, and that a synchronization reports.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{Context, Pool};
use crate::base::{Named, Result, error};
use crate::memory::{Ledger, MemoryKind, Region};
use crate::ops::recurrent::length_fault;
use crate::ops::rl::{Objective, distribution_fault};
use crate::ops::{scan, step};

/// `Fault` of `kernels/prelude.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    kind: u32,
    is_unsigned: u32,
    value: u64,
    limit: u64,
}

pub struct Flag(Region);

impl Flag {
    /// It has a ledger of its own, so that a new device has allocated nothing.
    pub fn new(pool: &Arc<Pool>) -> Result<Self> {
        Ledger::new()
            .allocate(Arc::clone(pool) as _, size_of::<Record>(), MemoryKind::Device)
            .map(Self)
    }

    pub fn address(&self) -> usize {
        self.0.address()
    }

    /// Waits for the stream, and lowers the flag if it has to report it.
    pub fn synchronize(&self, context: &Context) -> Result {
        let mut record = Record::zeroed();
        context.with(|driver| {
            driver.copy(
                (&raw mut record) as usize,
                self.address(),
                size_of::<Record>(),
                context.stream,
            )?;
            driver.synchronize(context.stream)
        })?;
        let Record { kind, is_unsigned, value, limit } = record;
        if kind == 0 {
            return Ok(());
        }
        context.with(|driver| driver.clear(self.address(), size_of::<Record>(), context.stream))?;
        let index = if is_unsigned == 0 { i128::from(value as i64) } else { value.into() };
        let out_of_range =
            |what: &str| error!(Data, "{what} {index} is out of range for {limit} rows");
        Err(match kind {
            1 => error!(Data, "div: an integer divisor is zero"),
            2 => out_of_range("gather_rows: index"),
            3 => {
                error!(Data, "cross_entropy: a target is {index}, out of range for {limit} classes")
            }
            4 => step::loss_fault(f64::from_bits(value)),
            5 => step::gradient_fault(f64::from_bits(value)),
            6 => out_of_range("scatter_add_rows: index"),
            7 => out_of_range("encoder: token id"),
            8 => out_of_range("encoder: position"),
            9 => length_fault(index, limit),
            10 => scan::growing_mamba_fault(),
            11 => scan::growing_rwkv_fault(),
            12..15 => Objective::ALL[kind as usize - 12].action_fault(index, limit),
            _ => distribution_fault(value),
        })
    }
}
