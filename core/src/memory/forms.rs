//! The forms that kernels make of a weight, such as the panels of a product, kept between calls.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Region;
use crate::base::{Layout, Result};

/// More would only come from inputs of many sizes, and each form is at least as large as its weight.
const MAX_FORMS: usize = 8;

/// What a form is made from, and how.
#[derive(Clone, Copy, PartialEq)]
pub struct FormKey {
    pub address: usize,
    pub layout: Layout,
    /// Numbers of the kernel's choice.
    pub recipe: [usize; 3],
}

struct Form {
    key: FormKey,
    region: Region,
    is_current: bool,
}

/// The weight's owner says when it has changed, and the next kernel then makes its form again.
#[derive(Default)]
pub struct PackedForms {
    has_changed: AtomicBool,
    /// The one used last comes last.
    forms: Mutex<Vec<Form>>,
}

impl PackedForms {
    pub fn note_change(&self) {
        self.has_changed.store(true, Ordering::Relaxed);
    }

    /// Frees them all. No kernel may be running on one.
    pub fn clear(&self) {
        self.forms.lock().clear();
    }

    /// The address of a form, which stays valid until the next call or [`Self::clear`]. `fill` writes
    /// the form there unless it is current.
    pub fn find_or_make(
        &self,
        key: FormKey,
        allocate: impl FnOnce() -> Result<Region>,
        fill: impl FnOnce(usize) -> Result,
    ) -> Result<usize> {
        let mut forms = self.forms.lock();
        if self.has_changed.swap(false, Ordering::Relaxed) {
            forms.iter_mut().for_each(|form| form.is_current = false);
        }
        if let Some(position) = forms.iter().position(|form| form.key == key) {
            forms[position..].rotate_left(1);
        } else {
            let excess = (forms.len() + 1).saturating_sub(MAX_FORMS);
            forms.drain(..excess);
            forms.push(Form { key, region: allocate()?, is_current: false });
        }
        let form = forms.last_mut().expect("it was found or added");
        if !form.is_current {
            fill(form.region.address())?;
            form.is_current = true;
        }
        Ok(form.region.address())
    }
}
