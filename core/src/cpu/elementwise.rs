use std::sync::atomic::{AtomicBool, Ordering};

use super::Cpu;
use super::activation::{self, activate, derive};
use super::copy::convert;
use super::element::{Element, with_element, with_real};
use super::power;
use super::simd::{Real, Simd, Span, Vector, dispatch, map_chunks, map_vectors};
use super::strip::{STAGE, Stage, Strip};
use crate::base::{Result, ensure};
use crate::ops::elementwise::*;
use crate::ops::{Checked, WriteMode};

impl Kernels for Cpu {
    fn cast(&mut self, op: Checked<Cast>) -> Result {
        let (src, dst) = (&op.src, &op.dst);
        if src.count() <= STAGE && src.is_packed() && dst.is_packed() {
            // Planning a walk would take longer than this copy.
            let dtypes = [dst.dtype(), src.dtype()];
            self.for_strips([dst, src], 1, &|[dst, src]| convert(dtypes, &src, &dst));
        } else {
            self.copy(src.into(), dst.into());
        }
        Ok(())
    }

    fn fill(&mut self, op: Checked<Fill>) -> Result {
        with_element!(op.carrier(), T => fill::<T>(self, &op));
        Ok(())
    }

    fn unary(&mut self, op: Checked<Unary>) -> Result {
        let simd = self.simd;
        if op.op == UnaryOp::Identity {
            self.copy((&op.x).into(), (&op.out).into());
            return Ok(());
        }
        with_element!(
            op.x.dtype(), T => unary::<T>(self, &op, |x, out| activate(simd, op.op, x, out)),
            unary::<T>(self, &op, |x, out| integer_unary(simd, op.op, x, out))
        );
        Ok(())
    }

    fn unary_backward(&mut self, op: Checked<UnaryBackward>) -> Result {
        with_real!(op.dy.dtype(), T => unary_backward::<T>(self, &op));
        Ok(())
    }

    fn binary(&mut self, op: Checked<Binary>) -> Result {
        let (simd, dtype) = (self.simd, op.a.dtype());
        if op.op == BinaryOp::Pow {
            self.for_strips([&op.out, &op.a, &op.b], power::COST, &|[out, a, b]| {
                power::raise(simd, dtype, &a, &b, &out)
            });
            return Ok(());
        }
        with_element!(dtype, T => binary::<T>(self, &op))
    }

    fn binary_scalar(&mut self, op: Checked<BinaryScalar>) -> Result {
        with_element!(op.a.dtype(), T => binary_scalar::<T>(self, &op));
        Ok(())
    }

    fn compare(&mut self, op: Checked<Compare>) -> Result {
        with_element!(op.a.dtype(), T => compare::<T>(self, &op));
        Ok(())
    }

    fn choose(&mut self, op: Checked<Where>) -> Result {
        with_element!(op.a.dtype(), T => choose::<T>(self, &op));
        Ok(())
    }

    fn axpy(&mut self, op: Checked<Axpy>) -> Result {
        let simd = self.simd;
        let alpha = op.alpha * op.factor.map_or(1.0, |factor| Strip::whole(simd, &factor).get());
        with_element!(
            op.x.dtype(), T => axpy::<T>(self, &op, |x, y| dispatch!(simd, add_multiple::<T>(alpha, x, y))),
            axpy::<T>(self, &op, |x, y| add_integer_multiple(simd, T::from_f64(alpha), x, y))
        );
        Ok(())
    }
}

fn fill<T: Element>(cpu: &mut Cpu, op: &Fill) {
    let value = T::from_scalar(op.value);
    cpu.for_strips([&op.out], 1, &|[out]| {
        let stage = Stage::new();
        let results = out.target(stage.span());
        results.iter().for_each(|slot| slot.set(value));
        out.commit(results);
    });
}

fn unary<T: Element>(cpu: &mut Cpu, op: &Unary, kernel: impl Fn(Span<T>, Span<T>) + Sync) {
    cpu.for_strips([&op.out, &op.x], activation::cost(op.op), &|[out, x]| {
        let stage = Stage::new();
        let results = out.target(stage.span());
        kernel(x.read(stage.span()), results);
        out.commit(results);
    });
}

fn integer_unary<T: Element>(simd: Simd, op: UnaryOp, x: Span<T>, out: Span<T>) {
    simd.vectorize(
        #[inline(always)]
        move || match op {
            UnaryOp::Neg => map_chunks(x, x, out, |x, _| T::ZERO.minus(x)),
            UnaryOp::Abs => {
                map_chunks(x, x, out, |x, _| if x < T::ZERO { T::ZERO.minus(x) } else { x })
            }
            UnaryOp::Square => map_chunks(x, x, out, T::times),
            UnaryOp::Relu => map_chunks(x, x, out, |x, _| x.greater(T::ZERO)),
            _ => unreachable!("{op} takes no integers"),
        },
    );
}

fn unary_backward<T: Real>(cpu: &mut Cpu, op: &UnaryBackward) {
    let (simd, derivative) = (cpu.simd, &op.derivative);
    cpu.for_strips([&op.dx, &op.dy, &derivative.saved], activation::cost(derivative.op), &|[
        dx,
        dy,
        saved,
    ]| {
        let stages = [Stage::<T>::new(), Stage::new()];
        let [first, second] = stages.each_ref().map(|stage| &stage.span()[..dx.len()]);
        write_gradient(simd, op.mode, &dx, [first, second], |results| {
            derive(simd, derivative, saved.read(first), dy.read(second), results);
        });
    });
}

/// Has `compute` fill a span that then replaces `out`, or is added to it. `compute` may use both
/// buffers too, as long as it reads an element of them before it writes that result.
#[inline(always)]
pub fn write_gradient<T: Element>(
    simd: Simd,
    mode: WriteMode,
    out: &Strip,
    [first, second]: [Span<T>; 2],
    compute: impl FnOnce(Span<T>),
) {
    let adds = mode == WriteMode::Accumulate;
    let mut results = if adds { &first[..out.len()] } else { out.target(first) };
    compute(results);
    if adds {
        let present = out.read(second);
        combine(simd, BinaryOp::Add, present, results, present);
        results = present;
    }
    out.commit(results);
}

/// [`write_gradient`] for values that are ready.
pub fn store_gradient<T: Element>(
    simd: Simd,
    mode: WriteMode,
    values: Span<T>,
    out: &Strip,
    buffer: Span<T>,
) {
    if mode == WriteMode::Overwrite {
        return out.store_from(values);
    }
    let present = out.read(buffer);
    combine(simd, BinaryOp::Add, present, values, present);
    out.commit(present);
}

#[inline(never)]
pub fn combine<T: Element>(simd: Simd, op: BinaryOp, a: Span<T>, b: Span<T>, out: Span<T>) {
    simd.vectorize(
        #[inline(always)]
        move || match op {
            BinaryOp::Add => map_chunks(a, b, out, T::plus),
            BinaryOp::Sub => map_chunks(a, b, out, T::minus),
            BinaryOp::Mul => map_chunks(a, b, out, T::times),
            BinaryOp::Div => map_chunks(a, b, out, T::over),
            BinaryOp::Min => map_chunks(a, b, out, T::lesser),
            BinaryOp::Max => map_chunks(a, b, out, T::greater),
            BinaryOp::Pow => unreachable!("a power has its own kernel"),
        },
    );
}

fn binary<T: Element>(cpu: &mut Cpu, op: &Binary) -> Result {
    let (simd, by_zero) = (cpu.simd, AtomicBool::new(false));
    cpu.for_strips([&op.out, &op.a, &op.b], 1, &|[out, a, b]| {
        let (first, second) = (Stage::<T>::new(), Stage::new());
        let (b, results) = (b.read(second.span()), out.target(first.span()));
        if !T::DTYPE.is_float()
            && op.op == BinaryOp::Div
            && b.iter().any(|divisor| divisor.get() == T::ZERO)
        {
            by_zero.store(true, Ordering::Relaxed);
        }
        combine(simd, op.op, a.read(first.span()), b, results);
        out.commit(results);
    });
    ensure!(!by_zero.into_inner(), Data, "div: an integer divisor is zero");
    Ok(())
}

fn binary_scalar<T: Element>(cpu: &mut Cpu, op: &BinaryScalar) {
    let simd = cpu.simd;
    let repeated = [T::from_scalar(op.b); STAGE];
    let is_power = op.op == BinaryOp::Pow;
    cpu.for_strips([&op.out, &op.a], if is_power { power::COST } else { 1 }, &|[out, a]| {
        // SAFETY: the array outlives the strip, which is no longer than a stage and is only read.
        let b = unsafe { Strip::new(simd, repeated.as_ptr() as usize, T::DTYPE, 1, out.len()) };
        if is_power {
            return power::raise(simd, T::DTYPE, &a, &b, &out);
        }
        let stage = Stage::<T>::new();
        let results = out.target(stage.span());
        combine(simd, op.op, a.read(stage.span()), b.read(&[]), results);
        out.commit(results);
    });
}

fn compare<T: Element>(cpu: &mut Cpu, op: &Compare) {
    let simd = cpu.simd;
    let (test, a, b) = match op.op {
        CompareOp::Gt => (CompareOp::Lt, &op.b, &op.a),
        CompareOp::Ge => (CompareOp::Le, &op.b, &op.a),
        test => (test, &op.a, &op.b),
    };
    cpu.for_strips([&op.out, a, b], 1, &|[out, a, b]| {
        let (first, second, flags) = (Stage::<T>::new(), Stage::new(), Stage::<i32>::new());
        let (a, b, flags) = (a.read(first.span()), b.read(second.span()), out.target(flags.span()));
        simd.vectorize(
            #[inline(always)]
            move || match test {
                CompareOp::Eq => map_chunks(a, b, flags, |a, b| i32::from(a == b)),
                CompareOp::Ne => map_chunks(a, b, flags, |a, b| i32::from(a != b)),
                CompareOp::Lt => map_chunks(a, b, flags, |a, b| i32::from(a < b)),
                _ => map_chunks(a, b, flags, |a, b| i32::from(a <= b)),
            },
        );
        out.commit(flags);
    });
}

fn choose<T: Element>(cpu: &mut Cpu, op: &Where) {
    let simd = cpu.simd;
    cpu.for_strips([&op.out, &op.condition, &op.a, &op.b], 1, &|[out, condition, a, b]| {
        let (first, second, flags) = (Stage::<T>::new(), Stage::new(), Stage::<i32>::new());
        let (a, b) = (a.read(first.span()), b.read(second.span()));
        let (flags, results) = (condition.read(flags.span()), out.target(first.span()));
        simd.vectorize(
            #[inline(always)]
            move || {
                // Whole chunks are read before they are written, so the result may replace an input.
                const CHUNK: usize = 32;
                let chunks = flags.chunks(CHUNK).zip(a.chunks(CHUNK)).zip(b.chunks(CHUNK));
                for (((flags, a), b), results) in chunks.zip(results.chunks(CHUNK)) {
                    let mut chosen = [T::ZERO; CHUNK];
                    for (slot, ((flag, a), b)) in chosen.iter_mut().zip(flags.iter().zip(a).zip(b))
                    {
                        *slot = std::hint::select_unpredictable(flag.get() != 0, a.get(), b.get());
                    }
                    results.iter().zip(chosen).for_each(|(slot, value)| slot.set(value));
                }
            },
        );
        out.commit(results);
    });
}

fn axpy<T: Element>(cpu: &mut Cpu, op: &Axpy, kernel: impl Fn(Span<T>, Span<T>) + Sync) {
    cpu.for_strips([&op.y, &op.x], 1, &|[y, x]| {
        let (first, second) = (Stage::new(), Stage::new());
        let results = y.read(first.span());
        kernel(x.read(second.span()), results);
        y.commit(results);
    });
}

#[inline(always)]
fn add_multiple<V: Vector>(alpha: f64, x: Span<V::Lane>, y: Span<V::Lane>) {
    map_vectors(
        [x, y],
        y,
        #[inline(always)]
        |[x, y]: [V; 2]| x.mul_add(V::of(alpha), y),
    );
}

fn add_integer_multiple<T: Element>(simd: Simd, alpha: T, x: Span<T>, y: Span<T>) {
    simd.vectorize(
        #[inline(always)]
        move || map_chunks(x, y, y, |x, y| y.plus(alpha.times(x))),
    );
}
