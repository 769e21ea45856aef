//! What the GPU layer needs of a vendor. Libraries load on first use, so none is needed to start.

mod cublas;
mod cuda;
pub mod cudnn;
mod hip;
mod hipblas;
mod hiprtc;
mod loader;
pub mod nccl;
mod nvrtc;
mod rocblas;

use std::ffi::{CStr, c_char};

pub use cuda::delay_until;
pub use loader::add_folder;
use parking_lot::RwLock;

use crate::base::{Dtype, Error, ErrorKind, Result};
use crate::memory::MemoryKind;

/// The vendors' handles, as numbers so that they cross threads.
pub type Handle = usize;

/// The threads of every launch's blocks.
pub const BLOCK: usize = 256;

/// Freeing memory, and making or ending a BLAS handle, may wait for the whole card, which is
/// illegal while any thread captures on it. Those calls share this lock; a capture has it alone.
pub static WHOLE_CARD: RwLock<()> = RwLock::new(());

#[derive(Clone, Copy, PartialEq)]
pub enum Vendor {
    Nvidia,
    Amd,
}

impl Vendor {
    /// The initialized driver, or why there is none and what to install.
    pub fn driver(self) -> Result<&'static dyn Driver> {
        match self {
            Self::Nvidia => cuda::driver(),
            Self::Amd => hip::driver(),
        }
    }

    pub fn compiler(self) -> Result<&'static dyn Compiler> {
        match self {
            Self::Nvidia => nvrtc::compiler(),
            Self::Amd => hiprtc::compiler(),
        }
    }

    pub fn require_blas(self) -> Result {
        match self {
            Self::Nvidia => cublas::require().map(drop),
            Self::Amd => hipblas::require(),
        }
    }

    /// `None` if the library cannot serve this card. The device's context must be current.
    pub fn blas(self) -> Result<Option<Box<dyn Blas>>> {
        let _no_capture = WHOLE_CARD.read();
        match self {
            Self::Nvidia => cublas::open().map(Some),
            Self::Amd => hipblas::open(),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Attribute {
    ComputeMode,
    Major,
    Minor,
    ThreadsPerBlock,
    WarpWidth,
    Multiprocessors,
    ClockKhz,
    MemoryClockKhz,
    MemoryBusBits,
}

/// The same in both vendors' enums.
pub const COMPUTE_MODE_PROHIBITED: u32 = 2;

/// From `allocate` on, a method acts in the context that [`Driver::enter`] made current. Handles
/// and addresses are those that this driver gave; kernel arguments are the launcher's to get right.
pub trait Driver: Sync {
    /// Of the driver and of the runtime, in the vendor's encoding.
    fn versions(&self) -> Result<(u32, u32)>;
    fn count(&self) -> Result<usize>;
    fn attribute(&self, index: usize, attribute: Attribute) -> Result<u32>;
    fn name(&self, index: usize) -> Result<String>;
    fn uuid(&self, index: usize) -> Result<[u8; 16]>;
    fn total_memory(&self, index: usize) -> Result<usize>;

    /// The context that every user of the device in this process shares.
    fn retain_context(&self, index: usize) -> Result<Handle>;
    fn release_context(&self, index: usize) -> Result;
    fn context_of_stream(&self, stream: Handle) -> Result<Handle>;
    /// Returns what [`Driver::leave`] needs to restore the host's.
    fn enter(&self, context: Handle) -> Result<Handle>;
    fn leave(&self, previous: Handle) -> Result;

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<usize>;
    fn free(&self, address: usize, kind: MemoryKind) -> Result;
    fn current_index(&self) -> Result<usize>;
    fn free_memory(&self) -> Result<usize>;
    /// Between any kinds of memory, which the addresses tell apart.
    fn copy(&self, dst: usize, src: usize, bytes: usize, stream: Handle) -> Result;
    fn clear(&self, address: usize, bytes: usize, stream: Handle) -> Result;

    /// One that does not wait for the legacy default stream.
    fn create_stream(&self) -> Result<Handle>;
    fn destroy_stream(&self, stream: Handle) -> Result;
    fn synchronize(&self, stream: Handle) -> Result;

    fn create_event(&self) -> Result<Handle>;
    /// It may still be pending.
    fn destroy_event(&self, event: Handle) -> Result;
    fn record_event(&self, event: Handle, stream: Handle) -> Result;
    fn wait_for_event(&self, event: Handle) -> Result;

    fn load_module(&self, image: &[u8]) -> Result<Handle>;
    fn unload_module(&self, module: Handle) -> Result;
    fn function(&self, module: Handle, name: &CStr) -> Result<Handle>;
    /// The kernel takes one struct, whose bytes these are. With `overlaps`, which only CUDA is given, it
    /// may start while the kernel before it runs.
    fn launch(
        &self,
        function: Handle,
        blocks: u32,
        arguments: &[u64],
        stream: Handle,
        overlaps: bool,
    ) -> Result;

    /// Other threads' calls stay legal meanwhile, except those that take [`WHOLE_CARD`].
    fn begin_capture(&self, stream: Handle) -> Result;
    /// Ends the capture whatever else fails, and returns an executable graph.
    fn end_capture(&self, stream: Handle) -> Result<Handle>;
    fn launch_graph(&self, graph: Handle, stream: Handle) -> Result;
    fn destroy_graph(&self, graph: Handle) -> Result;
}

pub trait Compiler: Sync {
    fn version(&self) -> Result<(i32, i32)>;
    /// The option that selects the current device, whose compute capability is given.
    fn target_option(&self, capability: (u32, u32)) -> Result<Option<String>>;
    /// Returns an image for [`Driver::load_module`].
    fn compile(&self, source: &CStr, options: &[&CStr]) -> Result<Vec<u8>>;
}

/// A column-major matrix, as both vendors take it, and its successors in a batch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stored {
    pub transposed: bool,
    pub leading: usize,
    pub batch_stride: usize,
    /// Of the address, the columns and the successors, in bytes. It follows from the strides alone,
    /// because it takes part in the choice of the algorithm.
    pub alignment: usize,
}

/// The tanh form of GELU as an epilogue. Its input is a matrix with the layout of the result.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Gelu {
    None,
    Forward,
    KeepingInput,
    Backward,
}

impl Gelu {
    pub fn has_input(self) -> bool {
        matches!(self, Self::KeepingInput | Self::Backward)
    }
}

/// `c = gelu?(alpha op(a) op(b) + beta c + bias?)`, where `c` is m x n and the bias has m entries. There
/// is no relu, because cuBLASLt does not promise that its own keeps NaN.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmShape {
    pub sizes: [usize; 3],
    pub batch: usize,
    pub matrices: [Stored; 3],
    pub factors: Dtype,
    pub result: Dtype,
    pub tf32: bool,
    pub has_bias: bool,
    pub gelu: Gelu,
    /// Whether `a` and `b`, of f8e4m3, have a scale.
    pub scaled: [bool; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmCall {
    pub shape: GemmShape,
    /// The bits of two f64.
    pub alpha_beta: [u64; 2],
    /// The addresses of a, b and c.
    pub matrices: [usize; 3],
    /// Those of the bias, the two scales and GELU's input, which are aligned, or 0.
    pub extras: [usize; 4],
}

impl GemmCall {
    /// Alpha or beta in the type of the sums, at the start of a word.
    fn scalar(&self, which: usize) -> u64 {
        let wide = self.alpha_beta[which];
        let narrow = bytemuck::cast([f64::from_bits(wide) as f32, 0.0]);
        if self.shape.factors == Dtype::F64 { wide } else { narrow }
    }
}

/// In bytes, of addresses and pitches. The vendors' fastest kernels need it, and all for f8e4m3.
pub const FAST_ALIGNMENT: usize = 16;

/// What NVIDIA recommends for Hopper, and more than older cards use.
pub const WORKSPACE_BYTES: usize = 32 << 20;

pub trait Blas: Send {
    /// Comes before a product and outside any capture. Graphs keep the address.
    fn use_workspace(&mut self, address: usize) -> Result;
    /// Picks and keeps an algorithm, never by timing; false if the library has none.
    fn prepare(&mut self, shape: &GemmShape) -> Result<bool>;
    fn multiply(&mut self, call: &GemmCall, stream: Handle) -> Result;
}

/// Both vendors number these alike: out of memory, and the faults that leave a context unusable.
fn driver_error(call: &str, code: u32, name: *const c_char) -> Error {
    let kind = match code {
        2 => ErrorKind::OutOfMemory,
        214 | 700 | 702 | 709 | 710 | 714..=719 => ErrorKind::DeviceLost,
        _ => ErrorKind::Backend,
    };
    // SAFETY: the driver gave NULL or a static string.
    let name = if name.is_null() { c"unknown" } else { unsafe { CStr::from_ptr(name) } };
    Error::new(kind, format_args!("{call} failed with {} ({code})", name.to_string_lossy()))
}

fn terminated_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
