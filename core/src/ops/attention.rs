use super::expect::*;
pub use super::expect::{MAX_HEAD_SIZE, check_head_size};
use super::random::{check_rate, keep_scale, keep_threshold};
use super::{Checked, Op, Operand, WriteMode};
use crate::base::philox::Stream;
use crate::base::{Dims, Dtype, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn attention(&mut self, op: Checked<Attention>) -> Result;
    fn attention_backward(&mut self, op: Checked<AttentionBackward>) -> Result;
}

/// What both passes take. A query and a key that the masks keep apart have no effect on each
/// other's results, whatever they, the value or the output's gradient hold.
#[derive(Clone, Copy)]
pub struct Attended {
    /// (batch, queries, heads, channels).
    pub q: View,
    /// Both (batch, keys, key heads, channels). Neighbouring query heads share a key head.
    pub k: View,
    pub v: View,
    /// (batch, keys); 0 hides a key.
    pub key_mask: Option<View>,
    /// Query `t` sees the keys up to `t + keys - queries`.
    pub causal: bool,
    /// Unless 0, a causal query sees only the last so many of those keys.
    pub window: usize,
    /// On the scores; 0 for `1 / sqrt(channels)`.
    pub scale: f64,
    /// On the weights, with the draws that `Dropout` would take for their tensor.
    pub dropout: f64,
    pub stream: Stream,
    /// As in `Dropout`.
    pub item_offset: Option<View>,
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub channels: usize,
}

impl Sizes {
    /// Of a value for each query.
    pub fn rows(&self) -> Dims {
        [self.batch, self.heads, self.queries].into()
    }
}

impl Attended {
    pub fn sizes(&self) -> Sizes {
        let (q, k) = (self.q.shape(), self.k.shape());
        Sizes {
            batch: q[0],
            queries: q[1],
            keys: k[1],
            heads: q[2],
            key_heads: k[2],
            channels: q[3],
        }
    }

    pub fn score_scale(&self) -> f64 {
        if self.scale == 0.0 { 1.0 / (self.q.shape().width() as f64).sqrt() } else { self.scale }
    }

    /// Of the scores that a causal mask leaves. A cache counts as full, for its length is data.
    fn product_flops(&self) -> f64 {
        let Sizes { queries, keys, .. } = self.sizes();
        let hidden = if self.causal { queries.min(keys).saturating_sub(1) } else { 0 };
        self.q.count() as f64 * (2 * keys - hidden) as f64
    }

    pub fn keep_threshold(&self) -> u64 {
        keep_threshold(self.dropout)
    }

    pub fn keep_scale(&self) -> f64 {
        keep_scale(self.dropout)
    }

    fn check(&self) -> Result {
        expect_float("q", &self.q)?;
        expect_heads("q", &self.q)?;
        expect_heads("k", &self.k)?;
        let Sizes { batch, keys, heads, key_heads, channels, .. } = self.sizes();
        expect_dtype("k", &self.k, self.q.dtype())?;
        expect_shape("k", &self.k, &[batch, keys, key_heads, channels].into())?;
        expect_like("v", &self.v, &self.k)?;
        check_settings(heads, key_heads, self.scale, self.dropout)?;
        check_window(self.window, self.causal)?;
        if let Some(mask) = self.key_mask.filter(|mask| mask.dtype() != Dtype::Bool) {
            expect_integer("key_mask", &mask)?;
        }
        expect_shape("key_mask", &self.key_mask, &[batch, keys].into())?;
        expect_single("item_offset", &self.item_offset)?;
        expect_dtype("item_offset", &self.item_offset, Dtype::U64)
    }

    fn check_lse(&self, lse: Option<&View>) -> Result {
        expect_dtype("lse", lse, self.q.dtype().computed())?;
        expect_shape("lse", lse, &self.sizes().rows())
    }
}

pub fn check_settings(heads: usize, key_heads: usize, scale: f64, dropout: f64) -> Result {
    ensure!(
        heads > 0 && key_heads > 0 && heads.is_multiple_of(key_heads),
        Shape,
        "there are {heads} query heads, expected a positive multiple of the {key_heads} key heads"
    );
    ensure!(
        scale.is_finite() && scale >= 0.0,
        Argument,
        "scale is {scale}, expected a finite value of at least 0"
    );
    check_rate(dropout)
}

pub fn check_window(window: usize, causal: bool) -> Result {
    ensure!(
        window == 0 || causal,
        Argument,
        "window is {window}, but only causal attention supports a window"
    );
    Ok(())
}

pub struct Attention {
    pub inputs: Attended,
    /// A packed i64 for each sample: only so many keys exist, and the causal mask aligns at the last of
    /// them. It lives on the device, so that the same op serves a growing cache. Kernels clamp it to the keys.
    pub used_keys: Option<View>,
    pub out: View,
    /// Each query's log-sum-exp of its scores; -inf if it sees no key.
    pub lse: Option<View>,
    /// (batch, heads, queries, keys), after dropout.
    pub weights: Option<View>,
}

impl Op for Attention {
    fn flops(&self) -> f64 {
        2.0 * self.inputs.product_flops()
    }

    fn check(&self) -> Result {
        let inputs = &self.inputs;
        inputs.check()?;
        expect_shape("used_keys", &self.used_keys, &[inputs.sizes().batch].into())?;
        expect_dtype("used_keys", &self.used_keys, Dtype::I64)?;
        let is_plain = self.weights.is_none() && inputs.dropout == 0.0;
        ensure!(
            self.used_keys.is_none_or(|used| used.is_packed() && is_plain),
            Internal,
            "a cache has packed lengths, and no weights or dropout"
        );
        expect_like("out", &self.out, &inputs.q)?;
        inputs.check_lse(self.lse.as_ref())?;
        let Sizes { batch, heads, queries, keys, .. } = inputs.sizes();
        expect_dtype_or_wider("weights", &self.weights, &inputs.q)?;
        expect_shape("weights", &self.weights, &[batch, heads, queries, keys].into())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let inputs = &self.inputs;
        [
            Operand::input("q", &inputs.q),
            Operand::input("k", &inputs.k),
            Operand::input("v", &inputs.v),
            Operand::input("key_mask", &inputs.key_mask),
            Operand::input("item_offset", &inputs.item_offset),
            Operand::input("used_keys", &self.used_keys),
            Operand::output("out", &self.out),
            Operand::output("lse", &self.lse),
            Operand::output("weights", &self.weights),
        ]
    }
}

pub struct AttentionBackward {
    pub inputs: Attended,
    pub y: View,
    pub lse: View,
    pub dy: View,
    pub mode: WriteMode,
    pub dq: Option<View>,
    pub dk: Option<View>,
    pub dv: Option<View>,
}

impl Op for AttentionBackward {
    fn flops(&self) -> f64 {
        4.0 * self.inputs.product_flops()
    }

    fn check(&self) -> Result {
        let inputs = &self.inputs;
        inputs.check()?;
        expect_like("y", &self.y, &inputs.q)?;
        inputs.check_lse(Some(&self.lse))?;
        expect_like("dy", &self.dy, &inputs.q)?;
        expect_like("dq", &self.dq, &inputs.q)?;
        expect_like("dk", &self.dk, &inputs.k)?;
        expect_like("dv", &self.dv, &inputs.k)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let inputs = &self.inputs;
        [
            Operand::input("q", &inputs.q),
            Operand::input("k", &inputs.k),
            Operand::input("v", &inputs.v),
            Operand::input("key_mask", &inputs.key_mask),
            Operand::input("item_offset", &inputs.item_offset),
            Operand::input("y", &self.y),
            Operand::input("lse", &self.lse),
            Operand::input("dy", &self.dy),
            Operand::output("dq", &self.dq),
            Operand::output("dk", &self.dk),
            Operand::output("dv", &self.dv),
        ]
    }
}
