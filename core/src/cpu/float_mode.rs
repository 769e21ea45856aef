//! The thread's floating-point control register. Kernels need round-to-nearest, subnormals kept and
//! no traps, whatever the host has set.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FloatMode(u32);

impl FloatMode {
    pub const STANDARD: Self = Self(if cfg!(target_arch = "x86_64") { 0x1F80 } else { 0 });
    /// MXCSR also holds the sticky exception flags, which are no part of the mode.
    const FLAGS: u32 = if cfg!(target_arch = "x86_64") { 0x3F } else { 0 };

    /// Makes this the thread's mode, and returns the one that it had.
    #[inline(always)]
    pub fn install(self) -> Self {
        let found = Self(read());
        if (found.0 ^ self.0) & !Self::FLAGS != 0 {
            write(self.0);
        }
        found
    }

    /// Undoes the [`Self::install`] of the standard mode that returned `self`.
    #[inline(always)]
    pub fn restore(self) {
        if (self.0 ^ Self::STANDARD.0) & !Self::FLAGS != 0 {
            write(self.0);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    #[inline(always)]
    pub fn read() -> u32 {
        let mut value = 0u32;
        // SAFETY: it stores four bytes into `value`.
        unsafe { asm!("stmxcsr [{0}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    #[inline(always)]
    pub fn write(value: u32) {
        // SAFETY: the value is the standard mode, or one that the register held before.
        unsafe { asm!("ldmxcsr [{0}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    #[inline(always)]
    pub fn read() -> u32 {
        let value: u64;
        // SAFETY: reading FPCR has no effect.
        unsafe { asm!("mrs {0}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value as u32
    }

    #[inline(always)]
    pub fn write(value: u32) {
        // SAFETY: the value is the standard mode, or one that the register held before.
        unsafe {
            asm!("msr fpcr, {0}", in(reg) u64::from(value), options(nostack, preserves_flags))
        };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub fn read() -> u32 {
        0
    }

    pub fn write(_: u32) {}
}

use register::{read, write};
