//! A point in a stream, which the host or another stream can wait for while later work goes on.

use std::sync::Arc;

use super::Context;
use super::driver::Handle;
use crate::base::Result;

pub struct Event {
    context: Arc<Context>,
    pub handle: Handle,
}

impl Event {
    /// After all work that has been sent to the device's stream.
    pub fn record(context: &Arc<Context>) -> Result<Self> {
        let handle = context.with(|driver| driver.create_event())?;
        let event = Self { context: Arc::clone(context), handle };
        context.with(|driver| driver.record_event(handle, context.stream)).map(|()| event)
    }

    pub fn wait(&self) -> Result {
        self.context.with(|driver| driver.wait_for_event(self.handle))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.clean_up(|driver| driver.destroy_event(self.handle));
    }
}
