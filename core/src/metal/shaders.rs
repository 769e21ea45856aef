//! Compiles a shader on its first use, and records its launches.

use std::num::NonZero;

use once_cell::unsync::OnceCell;
use wgpu::{
    BindGroupDescriptor, BindGroupEntry, BindingResource, BufferBinding, BufferUsages,
    CommandEncoder, ComputePipeline, ComputePipelineDescriptor, ShaderModuleDescriptor,
    ShaderSource,
};

use super::Metal;
use super::buffers::Place;
use crate::base::{Named, Result, named_enum};

/// Along one axis of a launch, on every device.
const MAX_GROUPS: usize = 65535;

named_enum! {
    /// By the names of their entry points.
    pub enum Shader {
        Copy = "copy", Fill = "fill", Draw = "draw",
        FieldLoad = "field_load", FieldRound = "field_round", FieldStore = "field_store",
    }
}

impl Shader {
    fn source(self) -> &'static str {
        match self {
            Self::Copy | Self::Fill | Self::Draw => include_str!("../../kernels/elements.wgsl"),
            _ => include_str!("../../kernels/field.wgsl"),
        }
    }
}

#[derive(Default)]
pub struct Shaders([OnceCell<ComputePipeline>; Shader::ALL.len()]);

impl Metal {
    fn pipeline(&self, shader: Shader) -> Result<&ComputePipeline> {
        self.shaders.0[shader as usize].get_or_try_init(|| {
            let (device, label) = (&self.queue.device, Some(shader.name()));
            let source = ShaderSource::Wgsl(shader.source().into());
            let pipeline = device.create_compute_pipeline(&ComputePipelineDescriptor {
                label,
                layout: None,
                module: &device.create_shader_module(ShaderModuleDescriptor { label, source }),
                entry_point: label,
                compilation_options: Default::default(),
                cache: None,
            });
            self.queue.status().map(|()| pipeline)
        })
    }

    /// The arguments are binding 0 and the places follow; each starts at a multiple of the queue's
    /// alignment. The groups are numbered along x and then y, and a few more may run than `groups`.
    pub(super) fn record(
        &self,
        encoder: &mut CommandEncoder,
        (shader, groups): (Shader, usize),
        arguments: &[u8],
        places: &[Place],
    ) -> Result {
        let pipeline = self.pipeline(shader)?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_DST;
        let own =
            Place { buffer: self.queue.buffer(arguments.len(), usage)?, bytes: 0..arguments.len() };
        self.queue.raw.write_buffer(&own.buffer, 0, arguments);
        let entries: Vec<_> = (0..).zip([&own].into_iter().chain(places)).map(entry).collect();
        let bindings = self.queue.device.create_bind_group(&BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &bindings, &[]);
        let rows = groups.div_ceil(MAX_GROUPS);
        pass.dispatch_workgroups(groups.div_ceil(rows) as u32, rows as u32, 1);
        Ok(())
    }
}

fn entry((binding, place): (u32, &Place)) -> BindGroupEntry<'_> {
    let resource = BindingResource::Buffer(BufferBinding {
        buffer: &place.buffer,
        offset: place.bytes.start as u64,
        size: NonZero::new(place.bytes.len().next_multiple_of(size_of::<u32>()) as u64),
    });
    BindGroupEntry { binding, resource }
}
