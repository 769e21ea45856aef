//! Loading, building, inspecting, running and saving models.

use std::path::Path;
use std::ptr::null;

use super::tensor::{array, shape_of};
use super::*;

handle!(Model, px_model, px_model_free);

/// An input or an output, with its shape for a batch of one.
#[derive(serde::Serialize)]
pub struct Port {
    pub name: String,
    #[serde(serialize_with = "serialize_dtype")]
    pub dtype: px_dtype,
    pub shape: Vec<usize>,
}

fn serialize_dtype<S: serde::Serializer>(dtype: &px_dtype, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(dtype_name(*dtype))
}

impl Device {
    pub fn load_pretrained(&self, path: &Path, options: &px_pretrained_options) -> Result<Model> {
        produce!(px_model_load_pretrained(self.0, c_string(path)?.as_ptr(), options)).map(Model)
    }

    pub fn load_onnx(&self, path: &Path) -> Result<Model> {
        produce!(px_model_load_onnx(self.0, c_string(path)?.as_ptr())).map(Model)
    }

    pub fn load_checkpoint(&self, path: &Path) -> Result<Model> {
        let mut model = MaybeUninit::new(null_mut());
        call!(px_model_load(self.0, c_string(path)?.as_ptr(), Some(&mut model), None))?;
        // SAFETY: it had a value from the start.
        Ok(Model(unsafe { model.assume_init() }))
    }

    pub fn new_model(&self, seed: u64) -> Result<Model> {
        let options = px_model_options { seed, ..defaults(px_model_options_init)? };
        produce!(px_model_create(self.0, &options)).map(Model)
    }

    pub fn clone_model(&self, model: &Model) -> Result<Model> {
        produce!(px_model_clone(model.0, self.0)).map(Model)
    }

    /// Gives every output; those of floats in f32.
    pub fn predict(&self, model: &Model, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let count = model.summary()?.output_count;
        let mut likes = Vec::with_capacity(count);
        call!(px_model_infer_shapes(
            model.0,
            array(inputs),
            inputs.len(),
            null(),
            count,
            likes.as_mut_ptr()
        ))?;
        // SAFETY: the call has written so many.
        unsafe { likes.set_len(count) };
        let allocate = |like: &px_tensor| {
            self.zeros(
                if is_float(like.dtype) { PX_DTYPE_F32 } else { like.dtype },
                &shape_of(like),
            )
        };
        let outputs: Vec<_> = likes.iter().map(allocate).collect::<Result<_>>()?;
        model.predict_into(inputs, &outputs).map(|()| outputs)
    }
}

impl Model {
    pub fn add_input(&self, width: usize) -> Result<px_node> {
        produce!(px_model_input(self.0, 1, &(width as i64)))
    }

    pub fn add_dense(
        &self,
        name: &str,
        input: px_node,
        units: usize,
        activation: px_unary_op,
    ) -> Result<px_node> {
        produce!(px_model_dense(
            self.0,
            c_string(name)?.as_ptr(),
            input,
            units as i64,
            activation,
            0
        ))
    }

    pub fn add_dropout(&self, input: px_node, rate: f64) -> Result<px_node> {
        produce!(px_model_dropout(self.0, input, rate))
    }

    pub fn summary(&self) -> Result<px_model_summary> {
        let mut own = blank!(px_model_summary);
        call!(px_model_summarize(self.0, &mut own)).map(|()| own)
    }

    pub fn describe(&self) -> Result<String> {
        sized_text(|text, capacity| produce!(px_model_describe(self.0, text, capacity)))
    }

    pub fn inputs(&self) -> Result<Vec<Port>> {
        let port = |index| {
            let like = produce!(px_model_input_shape(self.0, index))?;
            let name = sized_text(|text, capacity| {
                produce!(px_model_input_name(self.0, index, text, capacity))
            })?;
            Ok(Port { name, dtype: like.dtype, shape: shape_of(&like) })
        };
        (0..self.summary()?.input_count).map(port).collect()
    }

    pub fn output_name(&self, index: usize) -> Result<String> {
        sized_text(|text, capacity| produce!(px_model_output_name(self.0, index, text, capacity)))
    }

    pub fn output(&self, index: usize) -> Result<Port> {
        let like = produce!(px_model_output_shape(self.0, index))?;
        Ok(Port { name: self.output_name(index)?, dtype: like.dtype, shape: shape_of(&like) })
    }

    pub fn find_node(&self, name: &str) -> Result<px_node> {
        produce!(px_model_find_node(self.0, c_string(name)?.as_ptr()))
    }

    pub fn class_count(&self) -> Result<usize> {
        produce!(px_model_class_count(self.0))
    }

    /// `None` for a class that was never named.
    pub fn label(&self, class: usize) -> Result<Option<String>> {
        let label =
            sized_text(|text, capacity| produce!(px_model_label(self.0, class, text, capacity)))?;
        Ok((label != format!("LABEL_{class}")).then_some(label))
    }

    pub fn set_labels(&self, labels: &[String]) -> Result<()> {
        call!(px_model_set_labels(self.0, Strings::new(labels)?.as_ptr(), labels.len()))
    }

    pub fn metadata(&self, key: &str) -> Result<Option<String>> {
        let key = c_string(key)?;
        let get =
            |text, capacity| produce!(px_model_get_metadata(self.0, key.as_ptr(), text, capacity));
        unless(PX_ERROR_NOT_FOUND, sized_text(get))
    }

    pub fn set_metadata(&self, key: &str, value: &str) -> Result<()> {
        call!(px_model_set_metadata(self.0, c_string(key)?.as_ptr(), c_string(value)?.as_ptr()))
    }

    pub fn prepare_picture(&self, picture: &Tensor, out: &Tensor) -> Result<()> {
        check(px_model_prepare_picture(self.0, Some(&picture.0), Some(&out.0)))
    }

    pub fn predict_into(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
        call!(px_model_predict(self.0, array(inputs), inputs.len(), array(outputs), outputs.len()))
    }

    pub fn quantize(&self, quantization: px_quantization) -> Result<()> {
        check(px_model_quantize(self.0, quantization))
    }

    pub fn load_adapter(&self, path: &Path) -> Result<()> {
        call!(px_model_load_adapter(self.0, c_string(path)?.as_ptr()))
    }

    pub fn merge_adapter(&self) -> Result<()> {
        check(px_model_merge_adapter(self.0))
    }

    pub fn save_adapter(&self, path: &Path) -> Result<()> {
        call!(px_model_save_adapter(self.0, c_string(path)?.as_ptr()))
    }

    pub fn save_checkpoint(&self, optimizer: Option<&Optimizer>, path: &Path) -> Result<()> {
        call!(px_model_save(
            self.0,
            optimizer.map_or(null_mut(), |own| own.0),
            c_string(path)?.as_ptr()
        ))
    }

    pub fn save_folder(&self, path: &Path) -> Result<()> {
        call!(px_model_save_pretrained(self.0, c_string(path)?.as_ptr()))
    }

    pub fn save_onnx(&self, path: &Path) -> Result<()> {
        call!(px_model_save_onnx(self.0, c_string(path)?.as_ptr()))
    }

    pub fn save_gguf(&self, tokenizer: Option<&Tokenizer>, path: &Path) -> Result<()> {
        call!(px_model_save_gguf(
            self.0,
            tokenizer.map_or(null_mut(), |own| own.0),
            c_string(path)?.as_ptr()
        ))
    }
}
