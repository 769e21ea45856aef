//! A back end, and the profile that may be watching it.

use std::ops::{Deref, DerefMut};
use std::time::Instant;

use super::backend::{Backend, Repertoire};
use super::profile::Profile;
use crate::base::{Result, ensure, error};
use crate::ops::elementwise::Cast;
use crate::ops::{Checked, Runnable};

pub struct Queue {
    backend: Box<dyn Backend>,
    profile: Option<Box<Profile>>,
}

impl Queue {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self { backend, profile: None }
    }

    #[inline]
    pub fn launch(&mut self, op: Checked<dyn Runnable>) -> Result {
        self.watched(&*op, |backend| match backend.repertoire() {
            Repertoire::Complete(kernels) => op.launch(kernels),
            Repertoire::Partial(kernels) => kernels.launch(&*op),
        })
    }

    pub fn transfer(&mut self, op: Checked<Cast>) -> Result {
        self.watched(&*op, |backend| backend.transfer(op))
    }

    /// A graph would hide its ops from a profile.
    pub fn replays_graphs(&self) -> bool {
        self.profile.is_none()
    }

    pub fn start_profile(&mut self) -> Result {
        ensure!(self.profile.is_none(), State, "the device is being profiled already");
        self.profile = Some(Box::new(Profile::new()));
        Ok(())
    }

    pub fn stop_profile(&mut self) -> Result<Profile> {
        let profile = self.profile.take();
        profile
            .map(|own| own.ended())
            .ok_or_else(|| error!(State, "profiling has not been started"))
    }

    #[inline]
    fn watched(&mut self, op: &dyn Runnable, run: impl Fn(&mut dyn Backend) -> Result) -> Result {
        match &mut self.profile {
            None => run(&mut *self.backend),
            Some(profile) => timed(&mut *self.backend, profile, op, &run),
        }
    }
}

#[cold]
fn timed(
    backend: &mut dyn Backend,
    profile: &mut Profile,
    op: &dyn Runnable,
    run: &dyn Fn(&mut dyn Backend) -> Result,
) -> Result {
    let start = Instant::now();
    run(backend)?;
    backend.synchronize()?;
    profile.record(op, start..Instant::now());
    Ok(())
}

impl Deref for Queue {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.backend
    }
}

impl DerefMut for Queue {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.backend
    }
}
