//! A handle is a token of kind, generation and slot, so a wrong one is an error and not a crash.

use std::any::Any;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::{Arc, RwLockReadGuard};

use crate::base::{Error, Global, Result, ensure, error};

const SLOT_BITS: u32 = 24;
const KIND_SHIFT: u32 = 56;
/// No address has these bits in its top byte.
const TAG: usize = 0x70;
const KINDS: [&str; 11] = [
    "device",
    "buffer",
    "BLAS",
    "model",
    "optimizer",
    "tokenizer",
    "state",
    "table",
    "collective",
    "profile",
    "decoder",
];

/// An opaque C type, and the object that its handles stand for.
pub(super) trait Handle: Sized {
    type Object: Any + Send + Sync;
    /// An index into [`KINDS`] that no other type has.
    const KIND: usize;
}

#[derive(Default)]
struct Slot {
    generation: u32,
    /// `None` while it is vacant.
    kind: Option<usize>,
    object: Option<Arc<dyn Any + Send + Sync>>,
    /// Of the object. Finding it through the trait object would take two more loads.
    address: usize,
    /// The library frees it; the host may not.
    lent: bool,
}

struct Table {
    slots: Vec<Slot>,
    vacant: Vec<usize>,
}

static TABLE: Global<Table> = Global::new(Table { slots: Vec::new(), vacant: Vec::new() });

pub(super) fn lock_for_fork() -> impl Any {
    TABLE.write()
}

pub(super) fn insert<H: Handle>(object: impl Into<Arc<H::Object>>) -> Result<*mut H> {
    let object = object.into();
    occupy(|| object, false)
}

/// `make` runs only once nothing can fail.
pub(super) fn insert_with<H: Handle>(make: impl FnOnce() -> H::Object) -> Result<*mut H> {
    occupy(|| Arc::new(make()), false)
}

fn occupy<H: Handle>(make: impl FnOnce() -> Arc<H::Object>, lent: bool) -> Result<*mut H> {
    let mut table = TABLE.write();
    let index = table.vacant.pop().unwrap_or(table.slots.len());
    if index == table.slots.len() {
        let has_room = index < 1 << SLOT_BITS && table.slots.try_reserve(1).is_ok();
        ensure!(has_room, OutOfMemory, "cannot create another handle: {index} are already open");
        table.slots.push(Slot::default());
    }
    let slot = &mut table.slots[index];
    let object = make();
    slot.address = Arc::as_ptr(&object) as usize;
    slot.object = Some(object);
    (slot.kind, slot.lent) = (Some(H::KIND), lent);
    Ok(((TAG | H::KIND) << KIND_SHIFT | (slot.generation as usize) << SLOT_BITS | index) as *mut H)
}

impl Table {
    #[inline]
    fn find<H: Handle>(&self, handle: *mut H) -> Option<usize> {
        let token = handle as usize;
        let index = token & ((1 << SLOT_BITS) - 1);
        let slot = self.slots.get(index).filter(|_| token >> KIND_SHIFT == TAG | H::KIND)?;
        (slot.generation == (token >> SLOT_BITS) as u32 && slot.kind == Some(H::KIND))
            .then_some(index)
    }

    /// The caller drops the object after the lock, because that may run the host's callbacks.
    fn vacate(&mut self, index: usize) -> Option<Arc<dyn Any + Send + Sync>> {
        let slot = &mut self.slots[index];
        slot.kind = None;
        let object = slot.object.take();
        // A slot that has used up its generations retires.
        if let Some(next) = slot.generation.checked_add(1) {
            slot.generation = next;
            self.vacant.push(index);
        }
        object
    }
}

/// The object stays alive for as long as the result does, even if the handle is freed meanwhile.
#[inline]
pub(super) fn get<H: Handle>(name: &str, handle: *mut H) -> Result<Arc<H::Object>> {
    Lookup::new().get(name, handle)
}

/// Finds several handles under one lock. While it lives, its thread must not use handles otherwise.
pub(super) struct Lookup(RwLockReadGuard<'static, Table>);

impl Lookup {
    #[inline]
    pub(super) fn new() -> Self {
        Self(TABLE.read())
    }

    #[inline]
    pub(super) fn get<H: Handle>(&self, name: &str, handle: *mut H) -> Result<Arc<H::Object>> {
        self.borrow(name, handle).map(|object| Arc::clone(&object))
    }

    /// Without counting a reference, which costs as much as a small op.
    #[inline]
    pub(super) fn borrow<H: Handle>(
        &self,
        name: &str,
        handle: *mut H,
    ) -> Result<Borrowed<'_, H::Object>> {
        self.find(handle).ok_or_else(|| invalid(name, handle as usize, H::KIND))
    }

    #[inline]
    pub(super) fn find<H: Handle>(&self, handle: *mut H) -> Option<Borrowed<'_, H::Object>> {
        let slot = &self.0.slots[self.0.find(handle)?];
        debug_assert!(slot.object.as_ref().is_some_and(|object| object.is::<H::Object>()));
        // SAFETY: the slot has this kind, so `occupy` filled it with this type. The copy is never
        // dropped, and does not outlive the lock that keeps the slot's own reference in place.
        let copy = unsafe { Arc::from_raw(slot.address as *const H::Object) };
        Some(Borrowed(ManuallyDrop::new(copy), PhantomData))
    }
}

pub(super) struct Borrowed<'a, T>(ManuallyDrop<Arc<T>>, PhantomData<&'a Lookup>);

impl<T> std::ops::Deref for Borrowed<'_, T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

pub(super) fn free<H: Handle>(name: &str, handle: *mut H) -> Result {
    if handle.is_null() {
        return Ok(());
    }
    let mut table = TABLE.write();
    let index = table.find(handle).ok_or_else(|| invalid(name, handle as usize, H::KIND))?;
    ensure!(
        !table.slots[index].lent,
        Handle,
        "{name} is owned by the library and must not be freed"
    );
    let object = table.vacate(index);
    drop(table);
    drop(object);
    Ok(())
}

#[cold]
fn invalid(name: &str, token: usize, kind: usize) -> Error {
    let expected = KINDS[kind];
    match KINDS.get((token >> KIND_SHIFT) ^ TAG) {
        _ if token == 0 => error!(Argument, "{name} is NULL, expected a {expected} handle"),
        Some(&found) if found == expected => {
            error!(Handle, "{name} is a {expected} handle that has been freed")
        }
        Some(found) => error!(Handle, "{name} is a {found} handle, expected a {expected} handle"),
        None => error!(Handle, "{name} is {token:#x}, which is not a {expected} handle"),
    }
}

/// A handle that the host may use, but not free, until this is dropped.
pub(super) struct Lent<H: Handle>(usize, PhantomData<fn() -> H>);

impl<H: Handle> Lent<H> {
    pub(super) fn new(object: Arc<H::Object>) -> Result<Self> {
        Ok(Self(occupy::<H>(|| object, true)? as usize, PhantomData))
    }

    pub(super) fn handle(&self) -> *mut H {
        self.0 as *mut H
    }
}

impl<H: Handle> Drop for Lent<H> {
    fn drop(&mut self) {
        let mut table = TABLE.write();
        let object = table.find(self.handle()).and_then(|index| table.vacate(index));
        drop(table);
        drop(object);
    }
}
