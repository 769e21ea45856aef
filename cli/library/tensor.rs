//! Tensors that own their buffers.

use std::path::Path;
use std::ptr::null;

use bytemuck::Pod;

use super::*;

#[repr(transparent)]
pub struct Tensor(pub(super) px_tensor);

impl Drop for Tensor {
    fn drop(&mut self) {
        px_buffer_free(self.0.buffer);
    }
}

pub trait Element: Pod {
    const DTYPE: px_dtype;
}

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => { $(impl Element for $type { const DTYPE: px_dtype = $dtype; })* };
}

elements!(
    f32 = PX_DTYPE_F32,
    f64 = PX_DTYPE_F64,
    u8 = PX_DTYPE_U8,
    i32 = PX_DTYPE_I32,
    u64 = PX_DTYPE_U64
);

pub fn dtype_name(dtype: px_dtype) -> &'static str {
    let names = ["f32", "f64", "f16", "bf16", "i8", "u8", "i32", "i64", "u64", "bool", "f8e4m3"];
    names.get(dtype as usize).unwrap_or(&"unknown")
}

pub fn is_float(dtype: px_dtype) -> bool {
    dtype_name(dtype).contains('f')
}

pub(super) fn shape_of(tensor: &px_tensor) -> Vec<usize> {
    tensor.shape[..tensor.rank as usize].iter().map(|&size| size as usize).collect()
}

/// The tensors as the ABI takes them.
pub(super) fn array(tensors: &[Tensor]) -> *const px_tensor {
    tensors.as_ptr().cast()
}

impl Device {
    pub fn zeros(&self, dtype: px_dtype, shape: &[usize]) -> Result<Tensor> {
        let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        produce!(px_tensor_alloc(self.0, dtype, shape.len() as u32, shape.as_ptr())).map(Tensor)
    }

    pub fn tensor<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Tensor> {
        let out = self.zeros(T::DTYPE, shape)?;
        call!(px_tensor_write(Some(&out.0), values.as_ptr().cast(), size_of_val(values)))
            .map(|()| out)
    }

    pub fn cast(&self, tensor: &Tensor, dtype: px_dtype) -> Result<Tensor> {
        let out = self.zeros(dtype, &tensor.shape())?;
        check(px_copy(Some(&tensor.0), Some(&out.0))).map(|()| out)
    }

    /// Gives the elements in row-major order, converted to `T`.
    pub fn read<T: Element>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        if tensor.dtype() != T::DTYPE {
            return self.read(&self.cast(tensor, T::DTYPE)?);
        }
        let mut out = vec![T::zeroed(); tensor.shape().iter().product()];
        call!(px_tensor_read(Some(&tensor.0), out.as_mut_ptr().cast(), size_of_val(&out[..])))
            .map(|()| out)
    }

    /// A new tensor with those positions of the first axis.
    pub fn take_rows(&self, tensor: &Tensor, rows: &[usize]) -> Result<Tensor> {
        let mut shape = tensor.shape();
        shape[0] = rows.len();
        let out = self.zeros(tensor.dtype(), &shape)?;
        for (to, &from) in rows.iter().enumerate() {
            out.copy_row(to, tensor, from)?;
        }
        Ok(out)
    }

    /// A random order of the numbers below `count`, which is the same on every device.
    pub fn permutation(&self, count: usize, seed: u64) -> Result<Vec<usize>> {
        let draws = self.zeros(PX_DTYPE_U64, &[count])?;
        check(px_philox_fill(self.0, seed, 0, 0, 0, Some(&draws.0)))?;
        let mut order: Vec<usize> = (0..count).collect();
        for (at, draw) in self.read::<u64>(&draws)?.into_iter().enumerate() {
            order.swap(at, draw as usize % (at + 1));
        }
        Ok(order)
    }

    pub fn normal(&self, shape: &[usize]) -> Result<Tensor> {
        let out = self.zeros(PX_DTYPE_F32, shape)?;
        check(px_random_normal(self.0, 0, 0, 0, 0, 0.0, 1.0, Some(&out.0))).map(|()| out)
    }

    pub fn load_tensor(&self, path: &Path) -> Result<Tensor> {
        produce!(px_tensor_load(self.0, c_string(path)?.as_ptr(), null())).map(Tensor)
    }

    /// Loads one tensor of a safetensors file.
    pub fn load_entry(&self, path: &Path, name: &str) -> Result<Tensor> {
        produce!(px_tensor_load(self.0, c_string(path)?.as_ptr(), c_string(name)?.as_ptr()))
            .map(Tensor)
    }

    pub fn load_picture(&self, path: &Path) -> Result<Tensor> {
        produce!(px_picture_load(self.0, c_string(path)?.as_ptr())).map(Tensor)
    }
}

impl Tensor {
    pub fn dtype(&self) -> px_dtype {
        self.0.dtype
    }

    pub fn shape(&self) -> Vec<usize> {
        shape_of(&self.0)
    }

    /// The size of the first axis, or 0 for a scalar.
    pub fn rows(&self) -> usize {
        self.shape().first().copied().unwrap_or(0)
    }

    pub fn reshaped(mut self, shape: &[usize]) -> Result<Self> {
        let (shape, old): (Vec<i64>, _) = (shape.iter().map(|&size| size as i64).collect(), self.0);
        call!(px_view_reshape(&old, shape.len() as u32, shape.as_ptr(), &mut self.0)).map(|()| self)
    }

    fn row(&self, index: usize) -> Result<px_tensor> {
        let mut view = self.0;
        call!(px_view_slice(&self.0, 0, index as i64, 1, &mut view)).map(|()| view)
    }

    pub fn copy_row(&self, to: usize, source: &Self, from: usize) -> Result<()> {
        check(px_copy(Some(&source.row(from)?), Some(&self.row(to)?)))
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        call!(px_tensor_save(Some(&self.0), c_string(path)?.as_ptr()))
    }

    pub fn write_heatmap(&self, images: &Self, path: &Path) -> Result<()> {
        call!(px_heatmap_write(Some(&self.0), Some(&images.0), null(), c_string(path)?.as_ptr()))
    }
}
